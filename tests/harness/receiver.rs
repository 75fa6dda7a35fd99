//! A webhook's receiver on loopback.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering},
    },
};

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Delivery {
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub status: u16,
}

#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    is_mattermost: bool,
    status: Arc<AtomicU16>,
    deliveries: Arc<Mutex<Vec<Delivery>>>,
}

impl Receiver {
    pub fn start() -> Self {
        Self::start_as(false)
    }

    /// Mattermost refuses a message that has a `type`.
    pub fn start_as(is_mattermost: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/hooks/t0ken", listener.local_addr().unwrap());
        let receiver =
            Self { url, is_mattermost, status: Arc::new(200.into()), deliveries: Arc::default() };
        let server = receiver.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|it| _ = server.answer(it))
        });
        receiver
    }

    fn answer(&self, stream: TcpStream) -> Option<()> {
        let mut stream = BufReader::new(stream);
        let head = stream.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty());
        let headers: BTreeMap<String, String> = head
            .filter_map(|it| it.split_once(": ").map(|(name, value)| (name.into(), value.into())))
            .collect();
        let (mut body, status) = (String::new(), self.status.load(Ordering::Relaxed));
        stream
            .by_ref()
            .take(headers.get("content-length")?.parse().ok()?)
            .read_to_string(&mut body)
            .ok()?;
        let has_type = serde_json::from_str::<Value>(&body).ok()?.get("type").is_some();
        let status = if self.is_mattermost && has_type { 400 } else { status };
        self.deliveries.lock().unwrap().push(Delivery { headers, body, status });
        write!(stream.get_mut(), "HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").ok()
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::Relaxed);
    }

    pub fn deliveries(&self) -> Vec<Delivery> {
        self.deliveries.lock().unwrap().clone()
    }

    /// The bodies that it has taken.
    pub fn taken(&self) -> Vec<Value> {
        let taken = self.deliveries().into_iter().filter(|it| it.status == 200);
        taken.map(|it| serde_json::from_str(&it.body).unwrap()).collect()
    }

    /// The type of each, without the endings, which may come at any moment.
    pub fn kinds(&self) -> Vec<Value> {
        let kinds = self.taken().into_iter().map(|it| it["type"].clone());
        kinds.filter(|it| it != "resolved").collect()
    }

    /// Waits for the message that ends the first alert of `kind`.
    #[track_caller]
    pub fn until_resolved(&self, kind: &str) {
        let alert = self.taken().into_iter().find(|it| it["type"] == kind).unwrap();
        let ends =
            |it: &Value| it["type"] == "resolved" && it["data"]["resolves"]["id"] == alert["id"];
        super::until(&format!("the {kind} is resolved"), || self.taken().iter().any(ends));
    }

    #[track_caller]
    pub fn until_told(&self, kind: &str, words: &str) {
        let says = |it: &Value| it["type"] == kind && it["text"].as_str().unwrap().contains(words);
        super::until(&format!("it is told of a {kind}"), || self.taken().iter().any(says));
    }
}
