//! Calling a mesh from elsewhere.

use std::process::Command;

use super::{Finished, Mesh, Running};

pub struct Laptop<'a> {
    mesh: &'a Mesh,
    pub hosts: String,
    pub credential: String,
}

impl Mesh {
    /// With a new credential. `arguments` are those of `access create`.
    pub fn laptop(&self, arguments: &str) -> Laptop<'_> {
        let credential = self.run(&format!("access create {arguments}")).ok().stdout;
        Laptop { mesh: self, hosts: self.address(self.via), credential }
    }
}

impl Laptop<'_> {
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.mesh.dir.command(arguments);
        command.env("MESHNODE_HOST", &self.hosts).env("MESHNODE_ACCESS", &self.credential);
        command
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub fn run(&self, arguments: &str) -> Finished {
        self.spawn(arguments).finish()
    }

    #[track_caller]
    pub fn may_not(&self, arguments: &str) -> Finished {
        self.run(arguments).exits(6).says("permission denied")
    }
}
