//! Tests of the core, in one executable so that it is linked once.

mod agent;
mod backups;
mod bounds;
mod catalog;
mod common;
mod data;
mod encryption;
mod formats;
mod histories;
mod isolation;
mod large_services;
mod membership;
mod outcomes;
mod planner;
mod released;
mod routes;
mod schedules;
mod wiped_host;
