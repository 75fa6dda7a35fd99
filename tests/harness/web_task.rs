//! A task that serves HTTP/1.1 on `$PORT`. Usage: `web VERSION DIRECTORY`
//!
//! It answers with its version and slot, the head that it got, and the length of the body. It keeps
//! connections open, and has no graceful shutdown.
//!
//! | Path ends in | Does |
//! |---|---|
//! | `/slow` | Makes the file `waiting`, and answers once there is the file `release` |
//! | `/events` | Sends one chunk, and another once there is the file `release` |
//! | `/large` | Sends 256 MiB |
//! | `/drop` | Adds a line to the file `dropped`, and hangs up |
//! | `/socket` | Switches protocols, and echoes |
//! | `/metrics` | Sends the file `metrics` |
//! | `/user` | Sends the NTLM or Negotiate login that its connection has had, or else 401 |
//! | `.js` | Sends 404 unless the name has its version, or with `$IS_SPA` a page |
//! | `/login` | Sets a cookie |
//! | `/once` | Answers, and closes a moment later without having said so |
//! | `/verify` | As a login service: names the user of the cookie `session`, or else redirects |
//! | `/page`, `/picture` | Sends 40 KiB of HTML, or says that it is a picture |
//! | `/stream` | As `/events`, and says that it is an event stream |
//! | `/download` | Sends a byte every 50 ms, until there is the file `release` |
//! | `/hints` | Sends Early Hints first |
//!
//! It fails each `$FAIL_EVERY`th request, and all while there is the file `outage`. Each takes
//! `$DELAY_MS`, and the first `$COLD` take 150 ms. The paths that begin with `$FAULT_AT` get
//! `$FAULT`: a status, `empty` or `broken`. It adds each replayed request to the file `replayed`.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n";

static REQUESTS: AtomicU64 = AtomicU64::new(1);
static ANSWERED: AtomicU64 = AtomicU64::new(0);

fn main() {
    let [_, version, directory] = &env::args().collect::<Vec<_>>()[..] else { panic!() };
    let name = &format!("{version}.{}", env::var("MESH_SLOT").unwrap());
    let listener = TcpListener::bind(format!("0.0.0.0:{}", env::var("PORT").unwrap())).unwrap();
    fs::write("ready", "").unwrap();
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            scope.spawn(move || serve(&stream, name, Path::new(directory)));
        }
    });
}

fn serve(mut stream: &TcpStream, name: &str, directory: &Path) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut input = BufReader::new(stream);
    let await_release = || {
        while !directory.join("release").exists() {
            thread::sleep(Duration::from_millis(10));
        }
    };
    let mut login = None;
    loop {
        let lines = input.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
            return Ok(());
        };
        let mut text =
            format!("{name}\n{}\nbody: {}\n", head.join("\n"), read_body(&mut input, &head)?);
        if head.iter().any(|line| line == "mesh-replay: 1") {
            let mut log =
                File::options().create(true).append(true).open(directory.join("replayed"))?;
            log.write_all(format!("{name} {}\n", head.join(" | ")).as_bytes())?;
        }
        if let Some((response, closes)) = unusual_response(path, name) {
            stream.write_all(response.as_bytes())?;
            if closes {
                return Ok(());
            }
            continue;
        }
        match path.rsplit('/').next().unwrap() {
            "slow" => {
                fs::write(directory.join("waiting"), name)?;
                await_release();
            }
            kind @ ("events" | "stream") => {
                let kind = if kind == "stream" { "event-stream" } else { "plain" };
                write!(stream, "{CHUNKED}content-type: text/{kind}\r\n\r\n3\r\none\r\n")?;
                await_release();
                stream.write_all(b"3\r\ntwo\r\n0\r\n\r\n")?;
                continue;
            }
            "download" => {
                write!(stream, "{CHUNKED}\r\n")?;
                while !directory.join("release").exists() {
                    stream.write_all(b"1\r\n.\r\n")?;
                    thread::sleep(Duration::from_millis(50));
                }
                stream.write_all(b"3\r\nend\r\n0\r\n\r\n")?;
                continue;
            }
            "hints" => {
                stream.write_all(b"HTTP/1.1 103 Hints\r\nlink: </a.css>; rel=preload\r\n\r\n")?
            }
            "verify" => {
                let user = head.iter().find_map(|line| line.strip_prefix("cookie: session="));
                let start = match user {
                    Some("") => "200 OK".into(),
                    Some(user) => format!("200 OK\r\nremote-user: {user}\r\nset-cookie: seen=1"),
                    None => "302 Found\r\nlocation: https://login.example/".into(),
                };
                write!(stream, "HTTP/1.1 {start}\r\ncontent-length: {}\r\n\r\n{text}", text.len())?;
                continue;
            }
            "large" => {
                write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", 256 << 20)?;
                (0..256).try_for_each(|_| stream.write_all(&vec![0; 1 << 20]))?;
                continue;
            }
            "drop" => {
                return File::options()
                    .create(true)
                    .append(true)
                    .open(directory.join("dropped"))?
                    .write_all(b"\n");
            }
            "socket" => {
                stream.write_all(
                    b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
                )?;
                return io::copy(&mut input, &mut stream).map(drop);
            }
            "user" => {
                let given = head.iter().find_map(|line| line.strip_prefix("authorization: "));
                login = given.map(String::from).or(login);
                let status = if login.is_some() { "200 OK" } else { "401 Unauthorized" };
                let text = format!("{name}\n{}", login.as_deref().unwrap_or_default());
                write!(
                    stream,
                    "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{text}",
                    text.len()
                )?;
                continue;
            }
            "once" => {
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
                thread::sleep(Duration::from_millis(20));
                return Ok(());
            }
            "metrics" => text = fs::read_to_string(directory.join("metrics"))?,
            _ => {}
        }
        let number = |name| env::var(name).ok()?.parse().ok();
        let is_cold = ANSWERED.fetch_add(1, Relaxed) < number("COLD").unwrap_or(0);
        let delay = if is_cold { Some(150) } else { number("DELAY_MS") };
        thread::sleep(Duration::from_millis(delay.unwrap_or(0)));
        let is_due = number("FAIL_EVERY")
            .is_some_and(|it| REQUESTS.fetch_add(1, Relaxed).is_multiple_of(it));
        let status =
            if is_due || directory.join("outage").exists() { "500 Failed" } else { "200 OK" };
        let response = format!(
            "HTTP/1.1 {status}\r\nserver: task\r\ncontent-length: {}\r\n\r\n{text}",
            text.len()
        );
        stream.write_all(response.as_bytes())?;
    }
}

/// With whether the connection then closes.
fn unusual_response(path: &str, name: &str) -> Option<(String, bool)> {
    let respond = |status: &str, header: &str, text: &str| {
        format!("HTTP/1.1 {status} X\r\n{header}content-length: {}\r\n\r\n{text}", text.len())
    };
    let is_faulty = path.starts_with(&env::var("FAULT_AT").unwrap_or_default());
    let is_missing = path.ends_with(".js") && !path.contains(name.split('.').next()?);
    let response = match env::var("FAULT").ok().filter(|_| is_faulty).as_deref() {
        Some("empty") => respond("200", "", ""),
        Some("broken") => {
            return Some((respond("200", "", "half of it").replace(" of it", ""), true));
        }
        Some(status) => respond(status, &format!("location: {path}\r\n"), name),
        None if is_missing && env::var("IS_SPA").is_ok() => {
            respond("200", "content-type: text/html\r\n", name)
        }
        None if is_missing => respond("404", "", name),
        None if path.ends_with("/page") || path.ends_with("/picture") => {
            let kind = if path.ends_with("/page") { "text/html" } else { "image/png" };
            let header = format!("content-type: {kind}\r\netag: \"1\"\r\n");
            respond("200", &header, &"<p>Hi</p>\n".repeat(4096))
        }
        None if path.ends_with("/login") => respond("200", "set-cookie: id=1\r\n", name),
        None => return None,
    };
    Some((response, false))
}

fn read_body(input: &mut impl BufRead, head: &[String]) -> io::Result<u64> {
    let skip = |input: &mut dyn BufRead, bytes| io::copy(&mut input.take(bytes), &mut io::sink());
    if let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: ")) {
        return skip(input, length.parse().unwrap());
    }
    let (mut total, mut is_chunked) =
        (0, head.iter().any(|line| line == "transfer-encoding: chunked"));
    while is_chunked {
        let line = input.by_ref().lines().next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let size = u64::from_str_radix(&line, 16).unwrap();
        skip(input, size + 2)?;
        (total, is_chunked) = (total + size, size > 0);
    }
    Ok(total)
}
