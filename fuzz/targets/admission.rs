//! The body of a webhook call, and its query.

#![no_main]

use gpupact::protocol::Gpus;
use gpupact::webhook::review::{Answer, Review, time_allowed};
use gpupact::workload::MAX_COST;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    time_allowed(std::str::from_utf8(body).ok());
    if let Ok(review) = Review::decode(body) {
        assert!((Gpus::ZERO..=MAX_COST).contains(&review.pod.gpus()));
        review.pod.counted();
        review.respond(Answer::Allow { warnings: Vec::new() });
    }
});
