//! The status as text with bars. Each part of a bar has a glyph of its own, so colour adds nothing that is needed.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use anstyle::{AnsiColor, Style};

use super::{Burn, Quota, Site, Status};
use crate::plugin::output::wrap;
use crate::protocol::Gpus;
use crate::view::{gpus, list, pods, short_hours, span};

/// How many sites get a line of their own.
const SHOWN: usize = 12;
const LONGEST_NAME: usize = 20;
const NOTE_WIDTH: usize = 22;

type Paint = (char, Style);
const IN_USE: Paint = ('█', AnsiColor::Blue.on_default());
const OVERDRAFT: Paint = ('!', AnsiColor::Red.on_default());
const RESERVED: Paint = ('▒', AnsiColor::Cyan.on_default());
const IDLE: Paint = ('░', AnsiColor::Green.on_default());
const STRANDED: Paint = ('×', AnsiColor::Yellow.on_default());

#[derive(Clone, Copy)]
pub(super) struct Look {
    pub width: usize,
    pub colour: bool,
    pub all_sites: bool,
}

impl Look {
    pub fn draw(self, status: &Status) -> String {
        let warning = status
            .warning
            .iter()
            .map(|warning| wrap(&format!("Warning: {warning}."), "", self.width));
        let none = status
            .quotas
            .is_empty()
            .then(|| "There is no GpuQuota here.\n".to_owned());
        warning
            .chain(none)
            .chain(status.quotas.iter().map(|quota| self.quota(quota)))
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn quota(self, quota: &Quota) -> String {
        let Quota {
            name,
            here,
            in_use,
            sites,
            ..
        } = quota;
        let mode = quota
            .enforcement
            .map_or("deleted here".to_owned(), |mode| format!("{mode:?}"));
        let home = quota
            .home
            .as_ref()
            .map(|home| format!(", home {home}"))
            .unwrap_or_default();
        let use_of = match &quota.limit {
            _ if sites.is_empty() => "not counted yet".to_owned(),
            Some(limit) => format!("{in_use} of {limit} GPUs in use"),
            None => format!("{} in use, and no limit heard yet", gpus(*in_use)),
        };
        let title = wrap(&format!("{name}: {use_of} ({mode}{home})"), "", self.width);
        let mut text = format!("{}\n", self.paint(title.trim_end(), Style::new().bold()));
        let mut facts = Vec::new();
        if !sites.is_empty() {
            text += &self.sites(quota);
            facts.push(format!(
                "If cut off now, {here} could admit {}.",
                gpus(quota.admissible_if_cut_off)
            ));
        }
        if quota.stranded.is_positive() {
            let at: Vec<&str> = sites
                .iter()
                .filter(|site| site.silent && site.idle.is_positive())
                .map(|site| &*site.name)
                .collect();
            let at = if at.len() > 3 {
                format!("{} silent sites", at.len())
            } else {
                list(at, ", ")
            };
            facts.push(format!("Stranded: {} idle at {at}.", gpus(quota.stranded)));
        }
        if let Some(longest) = sites
            .iter()
            .filter_map(|site| site.longest_wait_seconds)
            .max()
        {
            let count = sites
                .iter()
                .fold(0_i64, |count, site| count.saturating_add(site.queued_pods));
            let asked = gpus(sites.iter().map(|site| site.queued_gpus).sum());
            facts.push(format!(
                "Queue: {} for {asked}; the oldest has waited {}.",
                pods(count),
                age(longest)
            ));
        }
        text.extend(
            facts
                .iter()
                .chain(&quota.problems)
                .map(|fact| wrap(fact, "  ", self.width)),
        );
        text.extend(quota.budget.iter().map(|burn| self.budget(burn)));
        text
    }

    fn sites(self, quota: &Quota) -> String {
        let is_here = |site: &Site| site.name == quota.here && !site.silent;
        let mut sites: Vec<&Site> = quota.sites.iter().collect();
        sites.sort_by_key(|site| {
            (
                !is_here(site),
                !site.overdraft.is_positive(),
                Reverse(site.size() + site.queued_gpus),
            )
        });
        let fits = self.all_sites || sites.len() <= SHOWN + 1;
        let (shown, rest) = sites.split_at(if fits { sites.len() } else { SHOWN });

        let figures =
            |site: &Site| [site.in_use, site.reserved, site.idle].map(|amount| amount.to_string());
        let headings = ["USED", "RSVD", "IDLE"];
        let widths = [0, 1, 2].map(|column| {
            shown
                .iter()
                .map(|site| figures(site)[column].len())
                .fold(4, usize::max)
        });
        let columns = |cells: [&str; 3]| {
            [0, 1, 2]
                .map(|at| format!(" {:>1$}", cells[at], widths[at]))
                .concat()
        };
        let names = shown
            .iter()
            .map(|site| site.name.chars().count())
            .fold(4, usize::max)
            .min(LONGEST_NAME);
        let bars = self
            .width
            .saturating_sub(2 + names + 1 + columns(headings).len() + 2 + NOTE_WIDTH)
            .clamp(6, 48);
        let largest = shown
            .iter()
            .map(|site| site.size())
            .max()
            .unwrap_or_default();

        let mut text = format!("  {:names$} {:bars$}{}\n", "SITE", "", columns(headings));
        for site in shown {
            let (mark, name) = (
                if is_here(site) { '*' } else { ' ' },
                shorten(&site.name, names),
            );
            let parts = [
                (site.in_use.above(site.overdraft), IN_USE),
                (site.overdraft.min(site.in_use), OVERDRAFT),
                (site.reserved, RESERVED),
                (site.idle, if site.silent { STRANDED } else { IDLE }),
            ];
            let bar = self.bar(
                &parts.map(|(amount, paint)| (amount.milli(), paint)),
                largest.milli(),
                bars,
            );
            let line = format!(
                "{mark} {name:names$} {bar}{}  {}",
                columns(figures(site).each_ref().map(String::as_str)),
                site.note()
            );
            _ = writeln!(text, "{}", line.trim_end());
        }
        if !rest.is_empty() {
            let sum =
                |amount: fn(&Site) -> Gpus| rest.iter().map(|site| amount(site)).sum::<Gpus>();
            let (used, idle, silent) = (
                sum(|site| site.in_use),
                sum(|site| site.idle),
                rest.iter().filter(|site| site.silent).count(),
            );
            let summary = format!(
                "{} more sites ({silent} silent): {used} used, {idle} idle. See --all-sites.",
                rest.len()
            );
            text += &wrap(&summary, "  ", self.width);
        }
        let keys = [
            (IN_USE, "used"),
            (RESERVED, "reserved"),
            (IDLE, "idle"),
            (STRANDED, "stranded"),
            (OVERDRAFT, "overdraft"),
        ];
        let keys = keys.map(|((glyph, style), word)| {
            format!("{} {word}", self.paint(&glyph.to_string(), style))
        });
        text + &format!("  {}  * this site\n\n", keys.join("  "))
    }

    fn budget(
        self,
        Burn {
            month,
            used,
            budget,
            spent_in_seconds,
        }: &Burn,
    ) -> String {
        let percent = (i128::from(used.milli()) * 100)
            .checked_div(budget.milli().into())
            .unwrap_or(100);
        let colour = match percent {
            ..80 => IN_USE.1,
            80..100 => STRANDED.1,
            _ => OVERDRAFT.1,
        };
        let parts = [
            (used.min(budget).milli(), (IN_USE.0, colour)),
            (budget.above(*used).milli(), IDLE),
        ];
        let (bar, used, budget) = (
            self.bar(&parts, budget.milli(), 20),
            short_hours(*used),
            short_hours(*budget),
        );
        let forecast = spent_in_seconds
            .map(|seconds| format!("  At the present rate it is spent in {}.\n", age(seconds)));
        format!(
            "  Budget {bar} {percent}%: {used} of {budget} GPU-hours in {month}\n{}",
            forecast.unwrap_or_default()
        )
    }

    /// `whole` fills `width`. A part that is there at all gets a cell, if there is room.
    fn bar(self, parts: &[(i64, Paint)], whole: i64, width: usize) -> String {
        let (mut text, mut drawn, mut sum) = (String::new(), 0, 0_i128);
        for (place, (amount, (glyph, style))) in parts
            .iter()
            .enumerate()
            .filter(|(_, (amount, _))| *amount > 0)
        {
            sum += i128::from(*amount);
            let end = (sum * width as i128 * 2 / i128::from(whole.max(1)) + 1) / 2;
            let to_come = parts[place + 1..]
                .iter()
                .filter(|(amount, _)| *amount > 0)
                .count();
            let end = usize::try_from(end)
                .unwrap_or(width)
                .max(drawn + 1)
                .min(width - to_come);
            text += &self.paint(&glyph.to_string().repeat(end - drawn), *style);
            drawn = end;
        }
        text + &" ".repeat(width - drawn)
    }

    fn paint(self, text: &str, style: Style) -> String {
        if self.colour {
            format!("{style}{text}{style:#}")
        } else {
            text.to_owned()
        }
    }
}

impl Site {
    fn size(&self) -> Gpus {
        self.in_use + self.reserved + self.idle
    }

    fn note(&self) -> String {
        let silence = self.silent.then(|| {
            self.silent_seconds.map_or("silent".to_owned(), |seconds| {
                format!("silent {}", age(seconds))
            })
        });
        let queue = (self.queued_pods > 0).then(|| format!("{} queued", self.queued_pods));
        shorten(
            &silence
                .into_iter()
                .chain(queue)
                .collect::<Vec<_>>()
                .join(", "),
            NOTE_WIDTH,
        )
    }
}

fn age(seconds: u64) -> String {
    span(Duration::from_secs(seconds))
}

/// Names in a fleet often differ only at one end, so the middle goes.
fn shorten(text: &str, width: usize) -> String {
    let letters: Vec<char> = text.chars().collect();
    if letters.len() <= width {
        return text.to_owned();
    }
    let (head, tail) = (
        &letters[..width / 2],
        &letters[letters.len() - (width - 1) / 2..],
    );
    head.iter().chain(&['…']).chain(tail).collect()
}
