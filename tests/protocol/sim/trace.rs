//! How a trace shows a ledger.

use std::fmt::Write;

use gpupact::protocol::*;

/// One line of a trace.
pub fn describe(ledger: &Ledger) -> String {
    let row = &ledger.row;
    let short = |key: &RowKey| format!("{}.{:03}", key.member, key.epoch.0 % 1000);
    let moves = |counter: &Moves| {
        counter
            .iter()
            .map(|(key, gpus)| format!("{}={gpus} ", short(key)))
            .collect::<String>()
    };
    let mut line = format!(
        "{}: share {} use {} reserved {}",
        short(&row.key),
        row.account.share(),
        row.account.in_use(),
        row.account.reserved()
    );
    _ = write!(
        line,
        " | given {}| taken {}",
        moves(row.account.given()),
        moves(row.account.taken())
    );
    if let Some(want) = &row.demand.want {
        let asks = want
            .asks
            .iter()
            .map(|(key, gpus)| (key.clone(), *gpus))
            .collect();
        _ = write!(
            line,
            "| wants {} for {:?} from {}",
            want.total - row.account.taken().total(),
            want.urgency,
            moves(&asks)
        );
    }
    _ = write!(
        line,
        "| bids {} echo {} waited {}",
        row.demand.bids.len(),
        row.account.echo().is_some(),
        row.account.has_waited()
    );
    if let Some(Charter {
        id,
        home,
        limit,
        circulation,
        recounted,
        roster,
        ..
    }) = &ledger.charter
    {
        _ = write!(
            line,
            " | term {}.{} of {}, home {home}",
            id.term,
            id.version,
            short(&id.holder)
        );
        _ = write!(
            line,
            ", {circulation} of {limit}, recounted {recounted}, mixed {}, enrolled",
            roster.mixed()
        );
        roster
            .enrolled()
            .for_each(|key| _ = write!(line, " {}", short(&key)));
    }
    line
}
