//! How a trace shows a ledger.

use std::fmt::Write;

use gpupact::protocol::*;

/// One line of a trace.
pub fn describe(ledger: &Ledger) -> String {
    let (row, gauges) = (&ledger.row, &ledger.row.gauges);
    let short = |key: &RowKey| format!("{}.{:03}", key.member, key.epoch.0 % 1000);
    let moves = |counter: &GrowOnly<RowKey, Gpus>| {
        counter
            .iter()
            .map(|(key, gpus)| format!("{}={gpus} ", short(key)))
            .collect::<String>()
    };
    let mut line = format!(
        "{}: share {} use {} reserved {}",
        short(&row.key),
        row.share(),
        row.in_use(),
        gauges.reserved
    );
    _ = write!(
        line,
        " | given {}| taken {}",
        moves(&row.given),
        moves(&row.taken)
    );
    if let Some(want) = &gauges.want {
        let asks = want
            .asks
            .iter()
            .map(|(key, gpus)| (key.clone(), *gpus))
            .collect();
        _ = write!(
            line,
            "| wants {} for {:?} from {}",
            want.reach - row.taken.total(),
            want.urgency,
            moves(&asks)
        );
    }
    _ = write!(
        line,
        "| claims {} echo {} waited {}",
        gauges.claims.len(),
        gauges.echo.is_some(),
        gauges.waited
    );
    if let Some(Charter {
        id,
        home,
        limit,
        circulation,
        counted,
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
            ", {circulation} of {limit}, counted {counted}, mixed {}, enrolled",
            roster.mixed()
        );
        roster
            .enrolled()
            .for_each(|key| _ = write!(line, " {}", short(&key)));
    }
    line
}
