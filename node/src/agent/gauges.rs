//! Measuring tasks: their CPU, their memory, and the custom signals that they expose.
//!
//! A supervisor gets the last readings at once, and its request triggers the next round. So a
//! service that nobody asks about costs nothing.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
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
use mesh_wire::keeper::Workload;
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::timeout};

use super::{executor::Executor, side_commands};

const INTERVAL: Duration = Duration::from_secs(2);
/// For one command, or one page of metrics.
const TIMEOUT: Duration = Duration::from_secs(2);
/// An older reading counts as missing.
const STALE: Duration = Duration::from_secs(10);
const TASKS_AT_ONCE: usize = 16;
const MAX_PAGE_BYTES: usize = 4 << 20;

pub struct HealthyTask {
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
    tasks: BTreeMap<TaskId, Readings>,
    /// The signals whose failure has been logged.
    failed: BTreeSet<String>,
}

struct Readings {
    at: Instant,
    /// The raw readings.
    numbers: BTreeMap<String, Number>,
    /// The readings, with each total converted to a rate.
    values: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Number {
    Level(f64),
    /// A counter, of which only the growth per second is meaningful.
    Total(f64),
}

impl Gauges {
    /// `tasks` is awaited only if a round is due.
    pub fn read(
        self: &Arc<Self>,
        service: &Arc<Service>,
        tasks: impl Future<Output = Vec<HealthyTask>> + Send + 'static,
    ) -> BTreeMap<TaskId, BTreeMap<String, f64>> {
        let mut all = self.0.lock();
        all.retain(|_, it| it.idle_since.is_none_or(|since| since.elapsed() < STALE));
        let is_new = !all.contains_key(&service.id);
        let measured = all.entry(service.id).or_default();
        if is_new || measured.idle_since.take_if(|since| since.elapsed() >= INTERVAL).is_some() {
            let (this, service) = (self.clone(), service.clone());
            tokio::spawn(async move { this.take_round(&service, tasks.await).await });
        }
        let fresh = measured.tasks.iter().filter(|(_, it)| it.at.elapsed() < STALE);
        fresh.map(|(task, it)| (*task, it.values.clone())).collect()
    }

    async fn take_round(&self, service: &Service, tasks: Vec<HealthyTask>) {
        let measuring: Vec<_> = tasks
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
                    Err(why) if measured.failed.insert(name.clone()) => {
                        tracing::warn!(
                            "{}: cannot read a task's signal `{name}`: {why:#}",
                            service.name
                        );
                    }
                    Err(_) => {}
                }
            }
            let readings = Readings::after(measured.tasks.get(&task), numbers, Instant::now());
            measured.tasks.insert(task, readings);
        }
        let mut all = self.0.lock();
        let measured = all.entry(service.id).or_default();
        measured.tasks.retain(|_, it| it.at.elapsed() < STALE);
        measured.idle_since = Some(Instant::now());
    }
}

impl Readings {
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
    task: &HealthyTask,
    signals: &BTreeMap<String, SignalSource>,
) -> Vec<(String, Result<Number>)> {
    let mut wanted = BTreeSet::new();
    for source in signals.values() {
        if let SignalSource::Metric { port, path, .. } = source {
            wanted.insert((*port, path));
        }
    }
    let mut fetches = Vec::new();
    for (port, path) in wanted {
        fetches.push(async move {
            let page = timeout(TIMEOUT, fetch(task, port, path)).await;
            ((port, path), page.context("the request timed out").flatten())
        });
    }
    let pages = BTreeMap::from_iter(join_all(fetches).await);
    let mut results = Vec::new();
    for (signal, source) in signals {
        let number = match source {
            SignalSource::Command(command) => run(task, command).await,
            SignalSource::Metric { name, labels, port, path } => match &pages[&(*port, path)] {
                Ok(page) => find(page, name, labels),
                Err(error) => Err(anyhow!("cannot get {path} from port {port}: {error:#}")),
            },
        };
        results.push((signal.clone(), number));
    }
    let pid = task.pid;
    if let Ok(Some((cpu, memory))) =
        tokio::task::spawn_blocking(move || mesh_keeper::usage(pid)).await
    {
        results.push(("cpu".into(), Ok(Number::Total(cpu.as_secs_f64()))));
        results.push(("memory".into(), Ok(Number::Level(memory as f64))));
    }
    results
}

async fn run(task: &HealthyTask, command: &[String]) -> Result<Number> {
    let HealthyTask { executor, workload, .. } = task;
    let finished = side_commands::run(&**executor, workload, command, TIMEOUT).await;
    finished.failure.map_or(Ok(()), |failure| Err(anyhow!("the command {failure}")))?;
    let number = finished.stdout.trim().parse().map(Number::Level);
    number.map_err(|_| {
        anyhow!("the command printed {:?} instead of one number", text::clip(&finished.stdout, 40))
    })
}

async fn fetch(task: &HealthyTask, port: u16, path: &str) -> Result<String> {
    let address = match (task.endpoint.as_ref().and_then(|it| it.socket(port)), &task.workload) {
        (Some(address), _) => address,
        // The process has opened this port by itself.
        (None, Workload::Process(_)) => SocketAddr::from(([127, 0, 0, 1], port)),
        (None, _) => bail!("the task is not on any network"),
    };
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let request =
        Request::get(path).header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        ensure!(response.status().is_success(), "the task answered {}", response.status());
        let page = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
        Ok(String::from_utf8_lossy(&page.map_err(anyhow::Error::from_boxed)?.to_bytes())
            .into_owned())
    };
    tokio::join!(exchange, connection).0
}

fn find(page: &str, name: &str, labels: &BTreeMap<String, String>) -> Result<Number> {
    let MetricSum { value, is_counter } =
        sum_metric(page, name, labels).map_err(anyhow::Error::msg)?;
    Ok(if is_counter { Number::Total(value) } else { Number::Level(value) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_with_the_labels_are_added_up_and_a_counter_is_a_rate() {
        let page = "# TYPE done counter\r\ndone 30\r\njobs{queue=\"a\",host=\"1\"} \
                    2\njobs{queue=\"a\"} 3e0 17\njobs{queue=\"b\"} 9\njobs_old 50\n";
        let of_a = [("queue".into(), "a".into())].into();
        assert_eq!(find(page, "jobs", &of_a).unwrap(), Number::Level(5.0));
        assert!(find(page, "job", &BTreeMap::new()).is_err());

        let (began, done) = (Instant::now(), |it| BTreeMap::from([("done".into(), it)]));
        let first = Readings::after(None, done(Number::Total(10.0)), began);
        let second = Readings::after(
            Some(&first),
            done(find(page, "done", &BTreeMap::new()).unwrap()),
            began + INTERVAL,
        );
        let restarted =
            Readings::after(Some(&second), done(Number::Total(1.0)), began + INTERVAL * 2);
        assert_eq!(
            [first, second, restarted].map(|it| it.values.get("done").copied()),
            [None, Some(10.0), None]
        );
    }
}
