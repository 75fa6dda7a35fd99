//! A route with its description, and the OpenAPI document that the routes add up to.
//!
//! The schemas come from schemars. `aide` is stable only with an older schemars, and `utoipa` would
//! make every type of the model derive a second schema.

use axum::{
    extract::DefaultBodyLimit,
    handler::Handler,
    middleware::from_fn_with_state,
    routing::{MethodFilter, MethodRouter, on},
};
use mesh_api::{Changed, Failure};
use mesh_core::model::AccessRole;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{caller, handles::Handles};

/// JSON spells a file's bytes out, so a request may be several times the change that it makes.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

/// Path prefixes that a partitioned node still serves to a credential, besides the `read` role's
/// routes. They help to diagnose the problem, or continue a command that is already running.
const SERVED_WITHOUT_QUORUM: &[&str] =
    &["/v1/differences/", "/v1/doctor", "/v1/drains/", "/v1/sessions/"];

pub struct Route {
    role: AccessRole,
    method: &'static str,
    pub path: String,
    pub handler: MethodRouter<Handles>,
    summary: &'static str,
    /// Each parameter's name and JSON type.
    query: &'static [(&'static str, &'static str)],
    request: Option<Body>,
    response: Option<Body>,
}

/// A media type, and the shape of what it carries.
pub struct Body(&'static str, Option<fn(&mut SchemaGenerator) -> Schema>);

pub const BYTES: Body = Body("application/octet-stream", None);

impl Body {
    pub fn json<T: JsonSchema>() -> Self {
        Self("application/json", Some(SchemaGenerator::subschema_for::<T>))
    }

    /// One `T` to a line.
    pub fn lines<T: JsonSchema>() -> Self {
        Self("application/x-ndjson", Some(SchemaGenerator::subschema_for::<T>))
    }

    pub const fn text(media_type: &'static str) -> Self {
        Self(media_type, None)
    }
}

impl Route {
    /// `role` is the lowest role that may call it. `line` is the method and the path after `/v1/`.
    pub fn new<T: 'static>(
        role: AccessRole,
        line: &'static str,
        handler: impl Handler<T, Handles>,
        summary: &'static str,
    ) -> Self {
        let (method, path) = line.split_once(' ').unwrap_or(("GET", line));
        let filter = match method {
            "POST" => MethodFilter::POST,
            "DELETE" => MethodFilter::DELETE,
            _ => MethodFilter::GET,
        };
        let handler = on(filter, handler)
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
            .route_layer(from_fn_with_state(role, caller::require_role));
        Self {
            role,
            method,
            path: format!("/v1/{path}"),
            handler,
            summary,
            query: &[],
            request: None,
            response: None,
        }
    }

    /// Whether a quorum must first confirm that the caller's credential has not been revoked.
    pub fn needs_confirmed_credential(&self) -> bool {
        self.role > AccessRole::Read
            && !SERVED_WITHOUT_QUORUM.iter().any(|it| self.path.starts_with(it))
    }

    pub fn query(self, query: &'static [(&'static str, &'static str)]) -> Self {
        Self { query, ..self }
    }

    pub fn takes(self, body: Body) -> Self {
        Self { request: Some(body), ..self }
    }

    pub fn gives(self, body: Body) -> Self {
        Self { response: Some(body), ..self }
    }

    pub fn lists<T: JsonSchema>(self) -> Self {
        self.gives(Body::json::<Vec<T>>())
    }

    pub fn changes(self) -> Self {
        self.gives(Body::json::<Changed>())
    }

    fn describe(&self, schemas: &mut SchemaGenerator) -> Value {
        let mut content = |Body(media_type, schema): &Body| {
            let media = schema.map_or(json!({}), |it| json!({"schema": it(schemas)}));
            json!({*media_type: media})
        };
        let in_path =
            self.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path = in_path.map(|name| {
            let name = name.trim_start_matches('*');
            json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}})
        });
        let success = self.response.as_ref().map_or(json!({}), &mut content);
        let failure = content(&Body::json::<Failure>());
        let in_query = self
            .query
            .iter()
            .map(|(name, kind)| json!({"name": name, "in": "query", "schema": {"type": kind}}));
        let mut operation = json!({
            "summary": self.summary,
            "x-role": self.role,
            "parameters": in_path.chain(in_query).collect::<Vec<_>>(),
            "responses": {
                "200": {"description": "Success", "content": success},
                "default": {"description": "The request failed or was refused", "content": failure},
            },
        });
        if let Some(request) = &self.request {
            operation["requestBody"] = json!({"content": content(request)});
        }
        operation
    }
}

pub fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    for route in routes {
        paths[route.path.replace("{*", "{")][route.method.to_lowercase()] =
            route.describe(&mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "meshnode",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Served on a node's Unix socket, and to credentials that have at least \
                an operation's `x-role`. A read that may be out of date has the `mesh-stale` \
                header.",
        },
        "paths": paths,
        "components": {"schemas": schemas.take_definitions(true)},
    })
}
