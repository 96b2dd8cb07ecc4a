use proptest::prelude::*;

use super::*;

const CLEAN: &str =
    "grace = \"90s\"\nignore_port = [80, \"53/udp\"]\nwebhook = \"https://u:p@hooks.example/secret\"\n";

fn from_file(bytes: &[u8]) -> Result<Settings> {
    Settings::resolve(file::parse(bytes, "f.toml")?, &BTreeMap::new(), |_| Vec::new())
}

fn from_variable(name: &str, value: &str) -> Result<Settings> {
    Settings::resolve(Layers::default(), &[(name.to_owned(), value.to_owned())].into(), |_| Vec::new())
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = file::parse(b"grace = '1s'\nforward_grace = '2s'\ninterval = '3s'", "f.toml").unwrap();
    let variables = [("PORTLEAK_GRACE", "4s"), ("PORTLEAK_FORWARD_GRACE", "5s")]
        .map(|(name, value)| (name.into(), value.into()));
    let settings = Settings::resolve(file, &variables.into(), |key| {
        Vec::from_iter((key == "grace").then(|| "6s".into()))
    })
    .unwrap();
    let seconds = [settings.policy.grace, settings.policy.forward_grace, settings.interval]
        .map(|duration| duration.as_secs());
    assert_eq!(seconds, [6, 5, 3]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = from_file(CLEAN.as_bytes()).unwrap().describe();
    let utf16 = |order: fn(u16) -> [u8; 2]| [0xfeff].into_iter().chain(CLEAN.encode_utf16()).flat_map(order);
    let utf16 = [utf16(u16::to_be_bytes).collect(), utf16(u16::to_le_bytes).collect()];
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', " \t\n\n  ").replace("\"90s\"", "\" 1M 30S \""),
        CLEAN.replace("ignore_port", "Ignore-Port").replace("udp", "UDP").replace("https", "HTTPS"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(utf16) {
        assert_eq!(from_file(&bytes).unwrap().describe(), expected);
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_the_nearest_right_thing() {
    for (text, message) in [
        ("\n\nintervall = '5s'", "f.toml, line 3: there is no key `intervall`; the nearest is `interval`"),
        (
            "\ngrace = '5 minuts'",
            "f.toml, line 2: grace: \"5 minuts\" is not a duration; the nearest is \"5m\"",
        ),
        ("grace = 10", "f.toml, line 1: grace: \"10\" is not a duration; the nearest is \"10s\""),
        (
            "grace = '1s'\nGrace = '2s'",
            "f.toml, line 2: `grace` is already set in line 1; keep one of the two",
        ),
        ("[portleak]\ngrace = '1s'", "f.toml, line 1: the file has no sections; take out `portleak`"),
        ("grace = ['1s']", "f.toml, line 1: `grace` has the wrong type; give it one text in quotes"),
        ("\ngrace = “1s”", "use straight quotes in place of the curly ones"),
        ("grace\u{a0}= '1s'", "without the invisible character U+00A0"),
        ("g\0r\0", "save it as UTF-8, without the invisible character U+0000"),
        ("interval = '0s'", "is out of range; give from 100ms to 24h"),
    ] {
        let error = from_file(text.as_bytes()).unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}

#[test]
fn a_path_in_another_encoding_is_refused_and_not_misread() {
    let error = from_file(b"state_dir = '/run/caf\xe9'").unwrap_err();
    assert_eq!(error.to_string(), "f.toml is not UTF-8 text; save it as UTF-8");
}

#[test]
fn every_declared_setting_is_checked() {
    for setting in table::SETTINGS.iter().filter(|setting| setting.key != "node_name") {
        let error = from_variable(&setting.variable(), "~ no").unwrap_err().to_string();
        assert!(error.starts_with(&setting.variable()), "{error}");
    }
}

#[test]
fn a_webhooks_secret_is_never_shown() {
    let described = from_file(CLEAN.as_bytes()).unwrap().describe();
    assert!(described.contains("[\"https://hooks.example/...\"]"), "{described}");
    for url in ["ftp://u:secret@host/secret", "host/secret", "http://host:99999/secret", "http:///secret"] {
        assert!(!from_variable("PORTLEAK_WEBHOOK", url).unwrap_err().to_string().contains("secret"), "{url}");
    }
}

#[test]
fn variables_hold_lists_and_either_family_in_brackets() {
    let webhooks = from_variable("PORTLEAK_WEBHOOK", "http://a/?to=x,y, http://b/").unwrap().webhooks;
    assert_eq!(
        webhooks.iter().map(|url| url.uri.to_string()).collect::<Vec<_>>(),
        ["http://a/?to=x,y", "http://b/"]
    );
    assert_eq!(from_variable("PORTLEAK_LISTEN", "[10.0.0.1]:9").unwrap().listen.to_string(), "10.0.0.1:9");
    assert!(from_variable("PORTLEAK_PORT", "tcp://10.96.0.9:19642").is_ok());
    assert!(
        from_variable("PORTLEAK_WEBHOOKS", "http://a/")
            .unwrap_err()
            .to_string()
            .ends_with("PORTLEAK_WEBHOOK")
    );
}

proptest! {
    #![proptest_config(crate::tests::fuzz::config())]
    #[test]
    fn a_damaged_file_is_read_or_named(bytes in crate::tests::fuzz::damaged(CLEAN)) {
        if let Err(error) = from_file(&bytes) {
            prop_assert!(error.to_string().starts_with("f.toml"), "{error}");
        }
    }
}

#[test]
fn a_kinds_own_mode_beats_the_one_for_all() {
    let modes = |value| from_variable("PORTLEAK_AUTO_RECLAIM", value).map(|it| it.automatic.modes);
    let chosen = modes("Stale-Forward=ON, dry-run,surviving_process=off").unwrap();
    let of = |kind| chosen.get(&kind).copied();
    use crate::model::{Kind, Mode};
    assert_eq!(
        [Kind::StaleForward, Kind::OrphanedProxy, Kind::SurvivingProcess].map(of),
        [Some(Mode::On), Some(Mode::DryRun), None]
    );
    assert!(modes("off").unwrap().is_empty());
    assert!(modes("stale=on").unwrap_err().to_string().contains("choose from orphaned_proxy"));
}

#[test]
fn a_webhook_may_name_its_format_and_keeps_its_secret() {
    let settings = from_variable(
        "PORTLEAK_WEBHOOK",
        "Slack=https://a.test/secret,https://b.test/?a=b,c,pagerduty=secret",
    )
    .unwrap();
    let shown = Vec::from_iter(settings.webhooks.iter().map(ToString::to_string));
    assert_eq!(
        shown,
        ["slack=https://a.test/...", "https://b.test/...", "pagerduty=https://events.pagerduty.com/..."]
    );
    assert_eq!(settings.webhooks[2].routing_key(), Some("secret"));
    for (value, problem) in
        [("slak=https://a.test", "no format"), ("pagerduty=https://a.test", "integration key")]
    {
        assert!(from_variable("PORTLEAK_WEBHOOK", value).unwrap_err().to_string().contains(problem));
    }
}

#[test]
fn a_switch_is_never_taken_for_the_historys_directory() {
    let history = |value| from_variable("PORTLEAK_HISTORY_DIR", value).map(|settings| settings.history);
    assert!(["off", "False", "disabled"].into_iter().all(|value| history(value).unwrap().is_none()));
    assert!(history("true").err().unwrap().to_string().contains("give a path"));
}

#[test]
fn commas_separate_a_lists_values_wherever_it_is_given() {
    for (key, list, expected) in [
        ("ignore_container", "ci-*, web", r#"["ci-*", "web"]"#),
        ("ignore_namespace", "kube-*,shop,", r#"["kube-*", "shop"]"#),
        ("ignore_port", "80,53/udp", r#"["80", "53/udp"]"#),
        ("engine", "docker=/a,b,cri=/c", r#"["docker=/a,b", "cri=/c"]"#),
        ("webhook", "http://a/x,y,http://b/secret", r#"["http://a/...", "http://b/..."]"#),
        ("broken_webhook", "http://a/,PagerDuty=k", r#"["http://a/", "pagerduty=https://events."#),
    ] {
        let flag = |own: &str| Vec::from_iter((own == key).then(|| list.to_owned()));
        for settings in [
            from_file(format!("{key} = '{list}'").as_bytes()),
            from_file(format!("{key} = ['{list}']").as_bytes()),
            from_variable(&format!("PORTLEAK_{}", key.to_uppercase()), list),
            Settings::resolve(Layers::default(), &BTreeMap::new(), flag),
        ] {
            let described = settings.unwrap().describe();
            assert!(described.contains(&format!("\n{key} = {expected}")), "{described}");
        }
    }
    let ignore = from_file(b"ignore_container = 'ci-*,web'").unwrap().policy.ignore;
    assert_eq!(ignore.containers, ["ci-*", "web"]);
}

#[test]
fn what_would_be_misread_is_refused_with_the_cause() {
    for (line, cause) in [
        ("history_age = '90M'", "could be minutes or months"),
        ("ignore_container = 'ci-* web'", "commas separate names"),
        ("ignore_container = 'ci-*;web'", "take out ';'"),
        ("ignore_container = 'web-[0-9]'", "only * is a wildcard"),
        ("ignore_container = 'shop/web-0'", "name alone"),
        ("ignore_container = ['']", "a name is empty"),
        ("ignore_namespace = 'Shop'", "lower case"),
        ("ignore_namespace = 'kube_system'", "digits, - and *"),
        ("ignore_container = 'ci-.*'", "write * for .*"),
        ("webhook = 'http://a/x;http://b/secret'", "put a comma"),
        ("webhook = 'pagerduty=secret,secret2'", "more than one PagerDuty key"),
        ("engine = 'docker=/a cri=/b'", "a comma before the next"),
        ("history_dir = 'none'", "give a path, or off"),
        ("auto_reclaim_pause_file = '~/paused'", "give the full path"),
    ] {
        let error = from_file(line.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("line 1") && !error.contains("secret"), "{error}");
    }
    let age = |value| from_variable("PORTLEAK_HISTORY_AGE", value).unwrap().history.unwrap().age.as_secs();
    assert_eq!(["90min", "30D", "1 Month"].map(age), [5400, 2_592_000, 2_630_016]);
}
