//! The number of replicas, as the `scale` policy has it.

use std::time::Duration;

use super::{Draft, Topic};
use crate::{
    model::{EventKind, Scale, ScaleBounds},
    policy::{Action, Decision, Hook, Question, ScaleQuestion, Signal},
    signals::Traffic,
};

const INTERVAL: Duration = Duration::from_secs(3);
/// A rate over less time is mostly chance.
const SHORTEST_SPAN: Duration = Duration::from_secs(2);

impl Draft<'_> {
    pub fn autoscale(&mut self) {
        let (Some(bounds), Scale::Replicas(replicas)) =
            (*self.service.settings.scale_bounds, self.service.scale)
        else {
            return;
        };
        if self.service.removal.is_some()
            || self.service.is_stopped()
            || !self.catalog.policies.is_consulted(&self.service, Hook::Scale)
        {
            return;
        }
        let (latest, recorded) = (
            self.input.decisions.get(&Topic::Scale),
            self.input.service.decisions_on(Hook::Scale).next(),
        );
        self.outcome.scaling = latest.or(recorded).map(|it| it.answer.reason.clone());
        if let Some(decision) = latest {
            let asked = decision.answer.replicas.filter(|_| decision.answer.action == Action::Set);
            let wanted = asked.map_or(replicas, |it| bounds.nearest(it));
            if wanted != replicas || recorded.is_none_or(|it| !decision.repeats(it)) {
                self.record(decision);
                if asked.is_some_and(|it| it != wanted) {
                    self.overrule(&format!(
                        "`x-mesh.scale` allows {} to {} replicas",
                        bounds.min, bounds.max
                    ));
                }
                // The next question waits for this plan, which has its memo.
                return self.scale_to(wanted, replicas, decision);
            }
        }
        // One that was recorded by a clock that is ahead must not put the next off.
        let asked_at = latest.or(recorded).map(|it| it.at).filter(|at| *at <= self.now);
        if asked_at.is_none_or(|at| self.has_passed(at + INTERVAL)) {
            let question = self.scale_question(replicas, bounds);
            self.outcome.questions.push((Topic::Scale, question));
        }
    }

    fn scale_to(&mut self, wanted: u32, replicas: u32, decision: &Decision) {
        if wanted != replicas {
            (self.service.scale, *self.changes.replicas) = (Scale::Replicas(wanted), Some(wanted));
            self.event(
                EventKind::Service,
                format!("scaled from {replicas} to {wanted}: {}", decision.answer.reason),
            );
        }
    }

    fn scale_question(&self, replicas: u32, ScaleBounds { min, max }: ScaleBounds) -> Question {
        let healthy = self.healthy_slots();
        Question::Scale(ScaleQuestion {
            context: self.context(Hook::Scale),
            replicas,
            healthy,
            min,
            max,
            rolling_out: self.service.rollout.is_active(),
            signals: [self.gauges(&self.live_tasks()), self.rates(healthy).unwrap_or_default()]
                .concat(),
        })
    }

    /// None while a node is silent: its requests would pass for a drop in the load.
    fn rates(&self, tasks: u32) -> Option<Vec<Signal>> {
        let signals = self
            .signals()
            .filter(|it| tasks > 0 && it.has_traffic(self.now) && it.silent_nodes(self.now) == 0)?;
        let seconds = Some(signals.span()).filter(|it| *it >= SHORTEST_SPAN)?.as_secs_f64();
        let Traffic { requests, errors, latency } =
            Traffic::sum(signals.requests().map(|(.., traffic)| traffic));
        let mean_ms = (latency.count() > 0)
            .then(|| latency.total_micros as f64 / 1000.0 / latency.count() as f64);
        let rates = [("requests", requests as f64 / seconds), ("errors", errors as f64 / seconds)];
        let all = rates.into_iter().chain(mean_ms.map(|ms| ("latency", ms * f64::from(tasks))));
        Some(all.map(|(name, sum)| Signal { name: name.into(), sum, tasks }).collect())
    }
}
