//! An S3 server, `rclone serve s3`, and a mesh's backups in it.

use std::{
    net::{TcpListener, TcpStream},
    process::Command,
};

use serde_json::Value;

use super::{Finished, Mesh, Running, Scratch, own_address, until};

pub const PASSWORD: &str = "correct horse battery";
pub const SECRET_KEY: &str = "s3cr3t-access-key";

/// Its files are in a directory of its own, so it outlives any mesh.
pub struct Bucket {
    _dir: Scratch,
    pub url: String,
    _server: Running,
}

impl Bucket {
    pub fn start() -> Self {
        let (dir, listener) = (Scratch::new(), TcpListener::bind((own_address(), 0)).unwrap());
        let address = listener.local_addr().unwrap();
        drop(listener);
        dir.shell("mkdir -p buckets/site");
        let mut server = Command::new("rclone");
        server.args([
            "serve",
            "s3",
            "--config",
            "/dev/null",
            "--auth-key",
            &format!("tester,{SECRET_KEY}"),
        ]);

        server.args(["--addr", &address.to_string()]).arg(dir.path("buckets"));
        let _server = Running::start(&mut server);
        until("the S3 server listens", || TcpStream::connect(address).is_ok());
        Self { _dir: dir, url: format!("s3:http://{address}/site"), _server }
    }

    pub fn variables() -> String {
        format!("AWS_ACCESS_KEY_ID=tester AWS_SECRET_ACCESS_KEY={SECRET_KEY}")
    }

    /// Plain restic, in `dir`.
    pub fn restic(&self, dir: &Scratch, arguments: &str) -> Running {
        let mut command = Command::new("env");
        command
            .args(Self::variables().split(' '))
            .args(["restic", "--no-cache"])
            .args(arguments.split(' '));
        command.env("RESTIC_REPOSITORY", &self.url).env("RESTIC_PASSWORD", PASSWORD);
        Running::start(command.current_dir(dir.path("")))
    }
}

impl Mesh {
    /// Writes the files `password` and `storage.env` too.
    pub fn set_target(&self, url: &str, flags: &str) -> Finished {
        self.dir.write("password", format!("{PASSWORD}\n"));
        self.dir.write("storage.env", Bucket::variables().replace(' ', "\n"));
        self.run(&format!(
            "backup-target set {url} --password-file password --env-file storage.env {flags}"
        ))
    }

    /// Starts a new host from the repository, and sends commands to it.
    pub fn rebuild_from(&mut self, url: &str, flags: &str) -> usize {
        let (node, wrapped) =
            (self.add_host(), self.dir.wrapped(&format!("env {}", Bucket::variables())));
        let program = std::mem::replace(&mut self.dir.program, wrapped);
        let restore = format!("--restore-from {url} --restore-key-file password {flags}");
        self.start(
            node,
            &format!("--name n{node} --listen {}:0 {restore}", self.address_for(node)),
        );
        (self.via, self.dir.program) = (node, program);
        node
    }

    pub fn volume(&self, name: &str) -> Value {
        self.list("volume ls").into_iter().find(|it| it["name"] == name).unwrap()
    }

    pub fn backup_ids(&self, name: &str) -> Vec<String> {
        let all = self.list(&format!("volume backups {name}"));
        all.iter().map(|it| it["id"].as_str().unwrap().into()).collect()
    }
}
