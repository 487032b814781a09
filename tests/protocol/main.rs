//! Tests of the pure protocol: its merge, scripted scenarios, and seeded random runs.

mod charter;
mod counting;
mod formats;
mod lending;
mod merge;
mod random;
mod sim;
mod traces;
