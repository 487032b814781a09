//! The commands, flags and variables of both binaries, as their help gives them.

use std::collections::BTreeSet;
use std::path::Path;

use harness::Sandbox;

use crate::{release, today};

/// Lines such as `site add --peer`, `run GPUPACT_SITE` and `report --output csv`.
async fn interface(sandbox: &Sandbox, binary: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let mut ask = sandbox.command(binary);
        ask.args(command.split_whitespace()).arg("-h");
        let help = sandbox.run(ask).await.ok();
        names.insert(command.clone());

        let listed = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .take_while(|line| !line.is_empty());
        for name in listed.filter_map(|line| line.split_whitespace().next()) {
            if name != "help" {
                commands.push(format!("{command} {name}"));
            }
        }
        let mut flag = "";
        for line in help.lines().map(str::trim) {
            for word in line
                .split([' ', ','])
                .filter(|word| !word.is_empty())
                .take_while(|word| word.starts_with('-'))
            {
                flag = word.trim_end_matches('.');
                names.insert(format!("{command} {flag}"));
            }
            if let Some(variable) = between(line, "[env: ", "=") {
                names.insert(format!("{command} {variable}"));
            }
            for value in between(line, "[possible values: ", "]")
                .unwrap_or_default()
                .split_terminator(", ")
            {
                names.insert(format!("{command} {flag} {value}"));
            }
        }
    }
    names
}

fn between<'a>(line: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(line.split_once(before)?.1.split_once(after)?.0)
}

#[tokio::test]
async fn every_command_flag_and_variable_of_the_release_is_still_there() {
    let sandbox = Sandbox::default();
    let (old, new) = (release(), today());
    for (old, new, samples) in [
        (
            old.controller,
            new.controller,
            [" run --site", " run GPUPACT_SITE", " run --log-format json"],
        ),
        (
            old.plugin,
            new.plugin,
            [
                " site add --peer",
                " ca init GPUPACT_CA_DIR",
                " report --output csv",
            ],
        ),
    ] {
        let (released, current) = (
            interface(&sandbox, &old).await,
            interface(&sandbox, &new).await,
        );
        assert!(
            samples.iter().all(|sample| released.contains(*sample)),
            "the help was misread: {released:?}"
        );
        let lost: Vec<_> = released.difference(&current).collect();
        assert!(lost.is_empty(), "{} has lost {lost:?}", new.display());
    }
}
