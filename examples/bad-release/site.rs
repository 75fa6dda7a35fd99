//! `site serve` answers requests, and fails those for `$BROKEN_PAGE`. `site visit` reads every page
//! once, and then one a second.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

const PAGES: [&str; 10] =
    ["/", "/about", "/blog", "/cart", "/contact", "/docs", "/jobs", "/news", "/pricing", "/terms"];

fn main() -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    if env::args().nth(1).is_some_and(|it| it == "visit") {
        return visit(&format!("{}:{}", variable("WEB_HOST"), variable("WEB_PORT")));
    }
    let listener = TcpListener::bind(format!("0.0.0.0:{}", variable("PORT")))?;
    fs::write("ready", "")?;
    for stream in listener.incoming().flatten() {
        let broken_page = variable("BROKEN_PAGE");
        thread::spawn(move || answer(stream, &broken_page));
    }
    Ok(())
}

fn answer(mut stream: TcpStream, broken_page: &str) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|it| !it.is_empty()));
    let page = head.first().and_then(|it| it.split(' ').nth(1));
    let status = if page == Some(broken_page) { "500 Internal Server Error" } else { "200 OK" };
    stream.write_all(format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{status}\n").as_bytes())
}

fn visit(address: &str) -> io::Result<()> {
    let read = |page| {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(format!("GET {page} HTTP/1.0\r\n\r\n").as_bytes())?;
        let answer = io::read_to_string(stream)?;
        if !answer.contains(" 200 ") {
            println!("a visitor got {}", answer.lines().next().unwrap_or("no answer"));
        }
        io::Result::Ok(())
    };
    PAGES.into_iter().try_for_each(read)?;
    fs::write("ready", "")?;
    PAGES.into_iter().cycle().try_for_each(|page| {
        thread::sleep(Duration::from_secs(1));
        read(page)
    })
}
