//! Holds the source to the map in `CONTRIBUTING.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The rooms that are not listed are wiring, and may use all.
const MAY_USE: [(&str, &[&str]); 11] = [
    ("model", &[]),
    ("profiles", &["model"]),
    ("sources", &["model", "profiles"]),
    ("ledger", &["model", "profiles"]),
    ("report", &["model", "profiles", "ledger", "path"]),
    ("reclaim", &["model", "profiles", "ledger", "sources"]),
    ("path", &["model", "profiles"]),
    ("logging", &["model"]),
    ("notify", &["model", "report", "logging"]),
    ("store", &["model", "report", "logging", "ledger::state"]),
    ("serve", &["model", "report", "logging"]),
];

/// Each module as `room::file`, with its code: no comments and no tests.
fn modules(directory: &Path, parent: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = format!("{parent}{}", path.file_stem().unwrap().to_str().unwrap());
        if name.ends_with("tests")
            || name.ends_with("goldens")
            || path.extension().is_some_and(|it| it != "rs")
        {
            continue;
        } else if path.is_dir() {
            found.extend(modules(&path, &format!("{name}::")));
            continue;
        }
        let text = std::fs::read_to_string(path).unwrap();
        let code = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim().starts_with("//"));
        found.insert(name.trim_end_matches("::mod").to_owned(), code.collect());
    }
    found
}

fn all_modules() -> BTreeMap<String, String> {
    modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "")
}

/// The full paths of what a module names through `crate::` and `super::`.
fn paths_used(module: &str, code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (start, _) in code
        .match_indices("crate::")
        .chain(code.match_indices("super::"))
        .filter(|(at, _)| !code[..*at].ends_with(':'))
    {
        let end = code[start..].find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap();
        let (written, rest) = code[start..].split_at(end);
        let mut path: Vec<&str> = module.split("::").collect();
        written.split("::").for_each(|word| match word {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            word => path.push(word),
        });
        let group = rest
            .strip_prefix('{')
            .filter(|_| written.ends_with(':'))
            .map_or("", |rest| rest.split('}').next().unwrap());
        paths.extend(group.split(',').map(|item| path.join("::") + item.trim()));
    }
    paths
}

#[test]
fn each_room_uses_only_what_it_may() {
    for (module, code) in all_modules() {
        let Some((room, allowed)) = MAY_USE.iter().find(|(room, _)| module.starts_with(room)) else {
            continue;
        };
        for path in paths_used(&module, &code) {
            // The census needs the forwards, to know which addresses and flows to look at.
            if module.starts_with("sources::nat") && path.starts_with("path::forwards") {
                continue;
            }
            assert!(allowed.iter().chain([room]).any(|room| path.starts_with(room)), "{module} uses {path}");
        }
    }
}

#[test]
fn the_veto_knows_nothing_of_the_ledger() {
    let veto =
        Vec::from_iter(all_modules().into_iter().filter(|(name, _)| name.starts_with("reclaim::veto")));
    assert_eq!(veto.len(), 2);
    for (module, code) in veto {
        for path in paths_used(&module, &code) {
            let allowed = ["model", "profiles", "sources", "reclaim::veto"];
            assert!(allowed.iter().any(|room| path.starts_with(room)), "{module} uses {path}");
        }
        // Some of the ledger's conclusions are types of the model.
        for conclusion in ["Claim", "Plan", "Leak"] {
            assert!(!code.contains(conclusion), "{module} uses {conclusion}");
        }
    }
}

#[test]
fn only_the_state_file_knows_the_ledgers_state_and_nothing_is_imported_unnamed() {
    for (module, code) in all_modules() {
        let uses_ledger = paths_used(&module, &code).iter().any(|path| path.starts_with("ledger"));
        assert!(!(uses_ledger && module.starts_with("store::history")), "{module} uses the ledger");
        assert!(module.starts_with("sources") || !code.contains("::*;"), "{module} has a glob import");
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let (modules, mut uses) = (all_modules(), BTreeSet::new());
    for (module, code) in &modules {
        for path in paths_used(module, code) {
            // It counts between the two siblings in which the paths part.
            let (from, to): (Vec<_>, Vec<_>) = (module.split("::").collect(), path.split("::").collect());
            let parting = from.iter().zip(&to).position(|(a, b)| a != b);
            uses.extend(parting.map(|at| (from[..=at].join("::"), to[..=at].join("::"))));
        }
    }
    assert!(uses.contains(&("sources::observer".to_owned(), "sources::census".to_owned())));
    // What uses nothing, or is used by nothing, is in no circle.
    for _ in 0..modules.len() {
        let (users, used): (BTreeSet<_>, BTreeSet<_>) = uses.iter().cloned().unzip();
        uses.retain(|(from, to)| users.contains(to) && used.contains(from));
    }
    assert_eq!(uses, BTreeSet::new());
}

#[test]
fn each_of_these_is_done_in_one_place() {
    let modules = all_modules();
    let doing = |rooms: &[&str], signs: &[&str]| -> Vec<&str> {
        let does = |(name, code): &(&String, &String)| {
            rooms.iter().any(|room| name.starts_with(room)) && signs.iter().any(|sign| code.contains(sign))
        };
        modules.iter().filter(does).map(|(name, _)| name.as_str()).collect()
    };
    let files = ["File::open", "OpenOptions", "fs::open(", "fs::read(", "fs::read_", "fs::metadata"];
    assert!(
        doing(&["sources"], &files).iter().all(|name| name.starts_with("sources::host")),
        "{:?}",
        doing(&["sources"], &files)
    );
    assert_eq!(doing(&["ledger", "report", "reclaim"], &[".state = "]), ["ledger::verdict"]);
    assert_eq!(
        doing(&[""], &["nat::remove", "nat::put_back", "conntrack::delete", "end_process(*"]),
        ["reclaim::execute"]
    );
    let pure = ["model", "profiles", "ledger", "report"];
    assert_eq!(
        doing(&pure, &["std::fs", "std::io", "std::env", "Instant::now", "SystemTime::now", "log::"]),
        [""; 0]
    );
}
