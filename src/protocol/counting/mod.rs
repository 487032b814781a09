//! From the pods that an accountant sees to starts, ends and GPU time.

pub(super) mod meter;
