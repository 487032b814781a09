//! Needless refusals against the number of sites, with outages, as SVG.

use std::fmt::Write;

use crate::refusals::{Case, LIMITS, SITES, SPREADS};

const LINES: [(&str, &str, &str); 3] = [
    ("gpupact", "#0072b2", "none"),
    ("hub (model)", "#d55e00", "6 3"),
    ("fixed split (model)", "#666", "2 3"),
];
const PANEL: (f64, f64) = (200.0, 230.0);

pub fn draw(cases: &[Case]) -> String {
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 350" font-family="sans-serif" font-size="13">
<rect width="860" height="350" fill="white"/>
<text x="50" y="20" font-weight="bold">Pods refused while the fleet had room, with each site cut off 10% of the time (simulated; square-root scale)</text>
"#,
    );
    let panels = SPREADS
        .into_iter()
        .flat_map(|spread| LIMITS.map(|limit| (spread, limit)));
    for (place, (spread, limit)) in panels.enumerate() {
        let left = 50.0 + PANEL.0 * place as f64;
        let x = |sites: usize| {
            left + 15.0 + (PANEL.0 - 50.0) * (sites as f64 / 3.0).ln() / (40.0_f64 / 3.0).ln()
        };
        let y = |percent: f64| 60.0 + PANEL.1 * (1.0 - (percent / 100.0).sqrt());
        _ = writeln!(
            svg,
            r#"<text x="{left}" y="48">{spread:?} sites, limit {limit}</text>"#
        );
        for percent in [0.0, 1.0, 5.0, 10.0, 25.0, 50.0, 100.0] {
            _ = writeln!(
                svg,
                r##"<path d="M{left} {:.1}h{}" stroke="#ddd"/>"##,
                y(percent),
                PANEL.0 - 20.0
            );
            if place == 0 {
                _ = writeln!(
                    svg,
                    r#"<text x="44" y="{:.1}" text-anchor="end">{percent}%</text>"#,
                    y(percent) + 4.0
                );
            }
        }
        for sites in SITES {
            _ = writeln!(
                svg,
                r#"<text x="{:.1}" y="308" text-anchor="middle">{sites} sites</text>"#,
                x(sites)
            );
        }
        for (policy, (_, colour, dashes)) in LINES.iter().enumerate() {
            let shown = cases
                .iter()
                .filter(|case| case.outages && case.spread == spread && case.limit == limit);
            let points: Vec<String> = shown
                .map(|case| format!("{:.1},{:.1}", x(case.sites), y(case.needless[policy])))
                .collect();
            let style = format!(
                r#"fill="none" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{dashes}""#
            );
            _ = writeln!(svg, r#"<polyline points="{}" {style}/>"#, points.join(" "));
            if place == policy {
                _ = writeln!(
                    svg,
                    r#"<path d="M{left} 332h30" {style}/><text x="{}" y="336">{}</text>"#,
                    left + 36.0,
                    LINES[policy].0
                );
            }
        }
    }
    svg + "</svg>\n"
}
