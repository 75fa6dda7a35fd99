//! `exec`.

use std::io::{IsTerminal, Read, Write, stderr, stdin, stdout};

use anyhow::Result;
use mesh_api::{
    EXIT_HEADER, Opened, STREAM_HEADER, client,
    client::{Client, Method, escape},
};
use mesh_wire::session::{Invocation, Size};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::exit::Exit;

#[derive(clap::Args)]
pub struct Options {
    /// A service stands for its first running slot
    #[arg(value_name = "SLOT|SERVICE|TASK")]
    target: String,
    /// Give the command no terminal, even when this is one
    #[arg(short = 'T', long)]
    no_tty: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

/// Puts the terminal back as it was.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

fn size() -> Option<Size> {
    tcgetwinsize(stdout()).ok().map(|it| Size { rows: it.ws_row, columns: it.ws_col })
}

/// Returns the command's own exit status.
pub async fn exec(client: &Client, options: Options) -> Result<u8> {
    let terminal = size().filter(|_| !options.no_tty && stdin().is_terminal());
    let kind = std::env::var("TERM").ok().filter(|_| terminal.is_some());
    let environment = kind.map(|kind| ("TERM".into(), kind)).into_iter().collect();
    let invocation = Invocation { command: options.command, environment, terminal };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let opened: Opened =
        client.post(&format!("exec/{}", escape(&options.target)), &invocation).await?;
    let path = format!("sessions/{}", opened.session);
    let _raw = terminal.map(|_| Raw::enter()).transpose()?;
    let status = tokio::select! {
        status = print_output(client, &path) => status,
        Err(error) = send_input(client, &path) => Err(error),
        _ = interrupt.recv() => Ok(Exit::Interrupted as u8),
        _ = terminate.recv() => Ok(Exit::Interrupted as u8),
    };
    let _ = client.send(Method::DELETE, &path, Vec::new()).await;
    status
}

/// The command's bytes go out as they are, since they may be an archive or a screen.
async fn print_output(client: &Client, path: &str) -> Result<u8> {
    loop {
        let response = client.send(Method::GET, path, Vec::new()).await?;
        let header = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
        if let Some(status) = header(EXIT_HEADER) {
            return Ok(status.parse().unwrap_or(Exit::Error as u8));
        }
        let is_error = header(STREAM_HEADER) == Some("stderr");
        let bytes = client::bytes(response).await?;
        // On another thread, so that a slow reader holds up neither the input nor Ctrl-C.
        let print = move || match is_error {
            true => stderr().write_all(&bytes),
            false => stdout().write_all(&bytes).and_then(|()| stdout().flush()),
        };
        tokio::task::spawn_blocking(print).await??;
    }
}

async fn send_input(client: &Client, path: &str) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(1);
    // A thread that nobody waits for, as a read of standard input cannot be cancelled.
    std::thread::spawn(move || {
        let mut chunk = vec![0; 64 << 10];
        while let count = stdin().read(&mut chunk).unwrap_or(0)
            && sender.blocking_send(chunk[..count].to_vec()).is_ok()
            && count > 0
        {}
    });
    let mut resized = signal(SignalKind::window_change())?;
    loop {
        let (query, bytes) = tokio::select! {
            Some(chunk) = chunks.recv() => (String::new(), chunk),
            _ = resized.recv() => match size() {
                Some(Size { rows, columns }) => (format!("?rows={rows}&columns={columns}"), Vec::new()),
                None => continue,
            },
        };
        // The command may have ended without reading all of it, and its output says how.
        if client.send(Method::POST, &format!("{path}{query}"), bytes).await.is_err() {
            return Ok(());
        }
    }
}
