//! `site serve` answers requests, and fails every `$FAIL_EVERY`th. `site visit` sends 200 a second.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

fn main() -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    if env::args().nth(1).is_some_and(|it| it == "visit") {
        return visit(&format!("{}:{}", variable("WEB_HOST"), variable("WEB_PORT")));
    }
    let listener = TcpListener::bind(format!("0.0.0.0:{}", variable("PORT")))?;
    let fail_every = variable("FAIL_EVERY").parse().unwrap_or(u64::MAX);
    fs::write("ready", "")?;
    for (number, mut stream) in (1..).zip(listener.incoming().flatten()) {
        let status = if number % fail_every == 0 { "500 Internal Server Error" } else { "200 OK" };
        thread::spawn(move || {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            stream.write_all(
                format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{status}\n").as_bytes(),
            )
        });
    }
    Ok(())
}

fn visit(address: &str) -> io::Result<()> {
    fs::write("ready", "")?;
    loop {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let answer = io::read_to_string(stream)?;
        if !answer.contains(" 200 ") {
            println!("a visitor got {}", answer.lines().next().unwrap_or("no answer"));
        }
        thread::sleep(Duration::from_millis(5));
    }
}
