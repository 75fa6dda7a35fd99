//! How a request ended.

use crate::words::words;

words! {
    Outcome {
        /// A 2xx, a 304, a switch of protocols, or gRPC's `OK`.
        Ok = "ok",
        /// A 200 with no body, to a request other than `HEAD`.
        Empty = "empty",
        /// The task has no such script, style, font or image, but another revision does.
        Borrowed = "borrowed",
        /// A redirect elsewhere, a 401, a 403 or a 429, to a client that sticks to its task. Such
        /// clients are not shared out at random, and one with an expired login can repeat this.
        Session = "session",
        Redirect = "3xx",
        ClientError = "4xx",
        ServerError = "5xx",
        NoAnswer = "no-answer",
        /// The body broke off, or a gRPC call ended with no status.
        Broken = "broken",
        /// No response had begun after 5 s. However it ends later is a second outcome.
        Overdue = "overdue",
        /// The body had not ended after 5 s, likewise.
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
        !matches!(self, Self::Ok | Self::Borrowed | Self::Session)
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
