//! Measuring tasks: their CPU and memory, and the signals that they give of themselves.
//!
//! A supervisor gets the last figures at once, and its asking has the next ones taken. So a service
//! that nobody asks about costs nothing.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use http::{Request, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use mesh_core::{
    ids::{ServiceId, TaskId},
    model::{Endpoint, Service, SignalSource},
    signals::{MetricSum, sum_metric},
    text,
};
use mesh_wire::{keeper::Workload, session::Invocation};
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::timeout};

use super::{execute::execute, executor::Executor};

const INTERVAL: Duration = Duration::from_secs(2);
/// For one command, or one page of metrics.
const TIMEOUT: Duration = Duration::from_secs(2);
/// An older figure is missing.
const STALE: Duration = Duration::from_secs(10);
const TASKS_AT_ONCE: usize = 16;
const MAX_PAGE_BYTES: usize = 4 << 20;

/// A healthy task.
pub struct Subject {
    pub executor: Arc<dyn Executor>,
    pub task: TaskId,
    pub pid: u32,
    pub workload: Workload,
    pub endpoint: Option<Endpoint>,
}

#[derive(Default)]
pub struct Gauges(Mutex<HashMap<ServiceId, Measured>>);

#[derive(Default)]
struct Measured {
    /// When the last round ended. None while one is under way.
    idle_since: Option<Instant>,
    tasks: BTreeMap<TaskId, Figures>,
    /// So that a signal's fault is logged once.
    faults: BTreeMap<String, String>,
}

struct Figures {
    at: Instant,
    /// As they were read.
    numbers: BTreeMap<String, Number>,
    /// With each total made a rate.
    values: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Number {
    Level(f64),
    /// It only grows, so it is its growth a second that says anything.
    Total(f64),
}

impl Gauges {
    /// `subjects` is awaited only if a round is due.
    pub fn read(
        self: &Arc<Self>,
        service: &Arc<Service>,
        subjects: impl Future<Output = Vec<Subject>> + Send + 'static,
    ) -> BTreeMap<TaskId, BTreeMap<String, f64>> {
        let mut all = self.0.lock();
        all.retain(|_, it| it.idle_since.is_none_or(|since| since.elapsed() < STALE));
        let is_new = !all.contains_key(&service.id);
        let measured = all.entry(service.id).or_default();
        if is_new || measured.idle_since.take_if(|since| since.elapsed() >= INTERVAL).is_some() {
            let (this, service) = (self.clone(), service.clone());
            tokio::spawn(async move { this.take_round(&service, subjects.await).await });
        }
        let fresh = measured.tasks.iter().filter(|(_, it)| it.at.elapsed() < STALE);
        fresh.map(|(task, it)| (*task, it.values.clone())).collect()
    }

    async fn take_round(&self, service: &Service, subjects: Vec<Subject>) {
        let measuring: Vec<_> = subjects
            .iter()
            .map(|it| async { (it.task, measure(it, &service.settings.signals).await) })
            .collect();
        let mut results = stream::iter(measuring).buffer_unordered(TASKS_AT_ONCE);
        while let Some((task, results)) = results.next().await {
            let (mut all, mut numbers) = (self.0.lock(), BTreeMap::new());
            let measured = all.entry(service.id).or_default();
            for (name, result) in results {
                match result {
                    Ok(number) => drop(numbers.insert(name, number)),
                    Err(why) if measured.faults.insert(name.clone(), why.clone()).is_none() => {
                        tracing::warn!("{}: a task has no signal `{name}`: {why}", service.name);
                    }
                    Err(_) => {}
                }
            }
            let figures = Figures::after(measured.tasks.get(&task), numbers, Instant::now());
            measured.tasks.insert(task, figures);
        }
        let mut all = self.0.lock();
        let measured = all.entry(service.id).or_default();
        measured.tasks.retain(|_, it| it.at.elapsed() < STALE);
        measured.idle_since = Some(Instant::now());
    }
}

impl Figures {
    fn after(before: Option<&Self>, numbers: BTreeMap<String, Number>, at: Instant) -> Self {
        let value = |name: &String, number: Number| match number {
            Number::Level(level) => Some(level),
            Number::Total(total) => match before?.numbers.get(name)? {
                Number::Total(earlier) if *earlier <= total => {
                    Some((total - earlier) / (at - before?.at).as_secs_f64())
                }
                _ => None,
            },
        };
        let values = numbers.iter().filter_map(|(name, it)| {
            Some((name.clone(), value(name, *it).filter(|it| it.is_finite())?))
        });
        Self { at, values: values.collect(), numbers }
    }
}

async fn measure(
    subject: &Subject,
    signals: &BTreeMap<String, SignalSource>,
) -> Vec<(String, Result<Number, String>)> {
    let mut pages = BTreeMap::new();
    for source in signals.values() {
        if let SignalSource::Metric { port, path, .. } = source {
            pages.entry((*port, path)).or_insert(Err(String::new()));
        }
    }
    join_all(Vec::from_iter(pages.iter_mut().map(|((port, path), page)| async move {
        let fetched = timeout(TIMEOUT, fetch(subject, *port, path))
            .await
            .context("it took too long")
            .flatten();
        *page = fetched.map_err(|error| format!("cannot get {path} from port {port}: {error:#}"));
    })))
    .await;
    let mut results = Vec::new();
    for (signal, source) in signals {
        let number = match source {
            SignalSource::Command(command) => run(subject, command).await,
            SignalSource::Metric { name, labels, port, path } => pages[&(*port, path)]
                .as_ref()
                .map_err(String::clone)
                .and_then(|page| find(page, name, labels)),
        };
        results.push((signal.clone(), number));
    }
    let pid = subject.pid;
    if let Ok(Some((cpu, memory))) =
        tokio::task::spawn_blocking(move || mesh_keeper::usage(pid)).await
    {
        results.push(("cpu".into(), Ok(Number::Total(cpu.as_secs_f64()))));
        results.push(("memory".into(), Ok(Number::Level(memory as f64))));
    }
    results
}

async fn run(subject: &Subject, command: &[String]) -> Result<Number, String> {
    let invocation = Invocation { command: command.into(), ..Invocation::default() };
    let finished = execute(&*subject.executor, &subject.workload, invocation, TIMEOUT).await;
    finished.failure.map_or(Ok(()), |failure| Err(format!("its command {failure}")))?;
    let number = finished.stdout.trim().parse().map(Number::Level);
    number.map_err(|_| {
        format!("its command printed {:?}, and not one number", text::clip(&finished.stdout, 40))
    })
}

async fn fetch(subject: &Subject, port: u16, path: &str) -> Result<String> {
    let address =
        match (subject.endpoint.as_ref().and_then(|it| it.socket(port)), &subject.workload) {
            (Some(address), _) => address,
            // A port that it was not given, and has taken by itself.
            (None, Workload::Process(_)) => SocketAddr::from(([127, 0, 0, 1], port)),
            (None, _) => bail!("it is on no network"),
        };
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let request =
        Request::get(path).header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let page = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
        Ok(String::from_utf8_lossy(&page.map_err(anyhow::Error::from_boxed)?.to_bytes())
            .into_owned())
    };
    tokio::join!(exchange, connection).0
}

fn find(page: &str, name: &str, labels: &BTreeMap<String, String>) -> Result<Number, String> {
    let MetricSum { value, is_counter } = sum_metric(page, name, labels)?;
    Ok(if is_counter { Number::Total(value) } else { Number::Level(value) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_with_the_labels_are_added_up_and_a_counter_is_a_rate() {
        let page = "# TYPE done counter\r\ndone 30\r\njobs{queue=\"a\",host=\"1\"} 2\njobs{queue=\"a\"} 3e0 17\njobs{queue=\"b\"} 9\njobs_old 50\n";
        let of_a = [("queue".into(), "a".into())].into();
        assert_eq!(find(page, "jobs", &of_a).unwrap(), Number::Level(5.0));
        assert!(find(page, "job", &BTreeMap::new()).is_err());

        let (began, done) = (Instant::now(), |it| BTreeMap::from([("done".into(), it)]));
        let first = Figures::after(None, done(Number::Total(10.0)), began);
        let second = Figures::after(
            Some(&first),
            done(find(page, "done", &BTreeMap::new()).unwrap()),
            began + INTERVAL,
        );
        let restarted =
            Figures::after(Some(&second), done(Number::Total(1.0)), began + INTERVAL * 2);
        assert_eq!(
            [first, second, restarted].map(|it| it.values.get("done").copied()),
            [None, Some(10.0), None]
        );
    }
}
