//! Why a request failed or was refused.

use axum_core::response::{IntoResponse, Response};
use hyper::{StatusCode, header::CONTENT_TYPE};
use mesh_core::catalog::Rejection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[schemars(rename = "Error")]
#[error("{error}")]
pub struct Failure {
    pub kind: FailureKind,
    pub error: String,
    /// The keys that lead to the value at fault, in the Compose file that was deployed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum FailureKind {
    Invalid,
    NotFound,
    Refused,
    Removing,
    NoQuorum,
    OutcomeUnknown,
    Internal,
}

impl FailureKind {
    pub fn because(self, error: impl Into<String>) -> Failure {
        Failure { kind: self, error: error.into(), keys: Vec::new() }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Refused | Self::Removing => StatusCode::CONFLICT,
            Self::NoQuorum => StatusCode::SERVICE_UNAVAILABLE,
            Self::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = serde_json::to_string(&self).unwrap_or_default();
        (self.kind.status(), [(CONTENT_TYPE, "application/json")], body).into_response()
    }
}

impl From<Rejection> for Failure {
    fn from(rejection: Rejection) -> Self {
        let kind = match rejection {
            Rejection::Invalid(_) => FailureKind::Invalid,
            Rejection::NotFound(_) => FailureKind::NotFound,
            Rejection::Removing(_) => FailureKind::Removing,
            Rejection::Refused(_) | Rejection::Outdated(_) | Rejection::Deposed => {
                FailureKind::Refused
            }
        };
        kind.because(rejection.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        FailureKind::Internal.because(format!("{error:#}"))
    }
}
