//! The body of a webhook call, and its query.

#![no_main]

use gpupact::protocol::Gpus;
use gpupact::webhook::review::{Answer, Review, time_allowed};
use gpupact::workload::{MAX_COST, Rates};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    time_allowed(std::str::from_utf8(body).ok());
    if let Ok(review) = Review::decode(body) {
        let cost = review.pod.holder().map(|holder| Rates::default().cost(&holder));
        assert!((Gpus::ZERO..=MAX_COST).contains(&cost.unwrap_or_default()));
        review.respond(Answer::Allow { warnings: Vec::new() });
    }
});
