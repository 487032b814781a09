//! What a site says about a quota, what it stores, and what it has heard.

pub(super) mod bill;
pub(super) mod epoch;
pub(super) mod ledger;
pub(super) mod row;
pub(super) mod table;
