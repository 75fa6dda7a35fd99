//! How a request ended, and counts of that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counts::{Attempt, Histogram};
use crate::{time::micros, words::words};

words! {
    Outcome {
        /// A 2xx, a 304, a switch of protocols, or gRPC's `OK`.
        Ok = "ok",
        /// A 200 with no body, to a request other than `HEAD`.
        Empty = "empty",
        /// The task has no such script, style, font or image, but another revision does.
        Borrowed = "borrowed",
        Redirect = "3xx",
        ClientError = "4xx",
        ServerError = "5xx",
        NoAnswer = "no-answer",
        /// The body broke off, or a gRPC call ended with no status.
        Broken = "broken",
        /// The body had not ended after 5 s. If it ends later, that is a second outcome.
        Unfinished = "unfinished",
        /// The client left before the response began, or its own request was at fault.
        Abandoned = "abandoned",
        GrpcCancelled = "grpc-cancelled",
        GrpcUnknown = "grpc-unknown",
        GrpcInvalidArgument = "grpc-invalid-argument",
        GrpcDeadlineExceeded = "grpc-deadline-exceeded",
        GrpcNotFound = "grpc-not-found",
        GrpcAlreadyExists = "grpc-already-exists",
        GrpcPermissionDenied = "grpc-permission-denied",
        GrpcResourceExhausted = "grpc-resource-exhausted",
        GrpcFailedPrecondition = "grpc-failed-precondition",
        GrpcAborted = "grpc-aborted",
        GrpcOutOfRange = "grpc-out-of-range",
        GrpcUnimplemented = "grpc-unimplemented",
        GrpcInternal = "grpc-internal",
        GrpcUnavailable = "grpc-unavailable",
        GrpcDataLoss = "grpc-data-loss",
        GrpcUnauthenticated = "grpc-unauthenticated",
    }
}

impl Outcome {
    pub fn of_status(status: u16) -> Self {
        match status {
            ..300 | 304 => Self::Ok,
            300..400 => Self::Redirect,
            400..500 => Self::ClientError,
            _ => Self::ServerError,
        }
    }

    /// gRPC's codes 1 to 16 are the last variants, in order.
    pub fn of_grpc(code: usize) -> Self {
        let Some(index) = code.checked_sub(1) else { return Self::Ok };
        let statuses = &Self::WORDS[Self::GrpcCancelled as usize..];
        statuses.get(index).map_or(Self::GrpcUnknown, |(_, it)| *it)
    }

    /// Whether it is the server's fault, whatever was asked. These are a service's `errors`.
    pub fn is_failure(self) -> bool {
        use Outcome::*;
        matches!(self, ServerError | NoAnswer | Broken)
            || matches!(self, GrpcUnknown | GrpcDeadlineExceeded | GrpcUnimplemented)
            || matches!(self, GrpcInternal | GrpcUnavailable | GrpcDataLoss)
    }

    /// Whether it could be a sign of a bad release.
    pub fn is_notable(self) -> bool {
        !matches!(self, Self::Ok | Self::Borrowed | Self::Abandoned)
    }
}

/// The requests to one route of one revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub requests: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// Until the head of the response.
    pub latency: Histogram,
    pub body_bytes: u64,
    /// From the head to the end of the body, in total.
    pub body_micros: u64,
}

impl Tally {
    pub fn record(&mut self, attempt: Attempt) {
        self.requests += u64::from(!attempt.is_counted);
        attempt.outcome.into_iter().for_each(|it| *self.outcomes.entry(it).or_default() += 1);
        attempt.latency.into_iter().for_each(|it| self.latency.record(it));
        self.body_bytes = self.body_bytes.saturating_add(attempt.body_bytes);
        self.body_micros = self.body_micros.saturating_add(micros(attempt.body_time));
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// What has been counted since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut rest = self.clone();
        rest.combine(earlier, u64::saturating_sub);
        rest
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        self.requests = operation(self.requests, other.requests);
        self.body_bytes = operation(self.body_bytes, other.body_bytes);
        self.body_micros = operation(self.body_micros, other.body_micros);
        self.latency.combine(&other.latency, operation);
        for (outcome, count) in &other.outcomes {
            let own = self.outcomes.entry(*outcome).or_default();
            *own = operation(*own, *count);
        }
        self.outcomes.retain(|_, count| *count > 0);
    }

    pub fn count(&self, is_wanted: fn(Outcome) -> bool) -> u64 {
        self.outcomes.iter().filter(|(it, _)| is_wanted(**it)).map(|(_, count)| count).sum()
    }

    pub fn notable(&self) -> u64 {
        self.count(Outcome::is_notable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_codes_have_their_names() {
        let names = [0, 1, 5, 13, 16, 17].map(|code| Outcome::of_grpc(code).word());
        let expected = "ok grpc-cancelled grpc-not-found grpc-internal grpc-unauthenticated";
        assert_eq!(names.join(" "), format!("{expected} grpc-unknown"));
    }
}
