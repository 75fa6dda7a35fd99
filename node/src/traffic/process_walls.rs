//! Keeping containers from other projects' processes.

use mesh_core::routes::ProcessWall;

#[derive(Default)]
pub(super) struct ProcessWalls {}

impl ProcessWalls {
    pub async fn follow(&mut self, _: Vec<ProcessWall>) {}

    pub async fn until_disturbed(&mut self) {
        std::future::pending().await
    }
}
