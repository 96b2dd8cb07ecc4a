//! Every setting, declared once. Its flag, its variable, its key in the file, its line in
//! `run --check` and its row in `docs/reference.md` all come from here.

use super::values;

pub struct Setting {
    /// The key in the file. The flag and the variable are named after it.
    pub key: &'static str,
    pub shape: Shape,
    /// The commands that take it as a flag.
    pub flag: Flag,
    /// What the help calls the flag's value.
    pub value_name: &'static str,
    /// Whether the one-screen help lists it.
    pub is_common: bool,
    pub help: &'static str,
    /// What the reference adds to the help.
    pub more: &'static str,
    /// What it comes to without a value, if that needs saying.
    pub when_empty: &'static str,
    /// A valid value as `run --check` shows it.
    pub spell: fn(&str) -> String,
}

#[derive(Clone, Copy)]
pub enum Shape {
    One {
        default: &'static str,
    },
    /// Commas separate the values. A URL or a path may have commas of its own, so the list is split
    /// only before a part that `begins_value`.
    List {
        begins_value: fn(&str) -> bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    None,
    Run,
    /// `run` and `test-webhook`.
    Webhook,
    /// `run`, and the commands that look for themselves when there is no agent.
    Judging,
    Everywhere,
}

impl Setting {
    pub fn long_flag(&self) -> String {
        self.key.replace('_', "-")
    }

    pub fn variable(&self) -> String {
        format!("PORTLEAK_{}", self.key.to_uppercase())
    }

    pub fn is_list(&self) -> bool {
        matches!(self.shape, Shape::List { .. })
    }

    /// The default as the help gives it, which may be empty.
    pub fn shown_default(&self) -> &'static str {
        match self.shape {
            Shape::One { default } if !default.is_empty() => default,
            _ => self.when_empty,
        }
    }
}

const fn one(default: &'static str) -> Shape {
    Shape::One { default }
}

const LIST: Shape = Shape::List { begins_value: |_| true };

const PLAIN: Setting = Setting {
    key: "",
    shape: one(""),
    flag: Flag::None,
    value_name: "",
    is_common: false,
    help: "",
    more: "",
    when_empty: "",
    spell: str::to_owned,
};

const DURATION: Setting = Setting { value_name: "DURATION", spell: values::respell_duration, ..PLAIN };

/// Letter case makes no difference to these.
const WORD: Setting = Setting { spell: str::to_lowercase, ..PLAIN };

const WEBHOOKS: Setting = Setting {
    shape: Shape::List { begins_value: values::begins_webhook },
    flag: Flag::Webhook,
    value_name: "URL",
    spell: values::respell_webhook,
    ..PLAIN
};

/// In the order of the help.
pub const SETTINGS: &[Setting] = &[
    Setting {
        key: "listen",
        shape: one("127.0.0.1:19642"),
        flag: Flag::Run,
        value_name: "ADDRESS",
        is_common: true,
        help: "Where to serve /metrics",
        spell: values::respell_listen,
        ..PLAIN
    },
    Setting {
        key: "webhook",
        is_common: true,
        help: "Is told when a leak starts and ends. slack=, teams=, discord= or pagerduty= may come first",
        more: "At most 8",
        ..WEBHOOKS
    },
    Setting {
        key: "broken_webhook",
        help: "The same for a live container's port that traffic does not reach",
        ..WEBHOOKS
    },
    Setting {
        key: "webhook_headers_file",
        flag: Flag::Webhook,
        value_name: "FILE",
        help: "Has headers for the calls, one to a line",
        ..PLAIN
    },
    Setting {
        key: "reclaim",
        shape: one("enabled"),
        help: "If disabled, reclaim --yes refuses. Automatic reclaim has its own switch",
        ..WORD
    },
    Setting {
        key: "auto_reclaim",
        shape: LIST,
        flag: Flag::Run,
        value_name: "MODE",
        is_common: true,
        help: "Free leaks unasked: off, dry-run, on, or KIND=MODE",
        when_empty: "off",
        ..WORD
    },
    Setting {
        key: "auto_reclaim_delay",
        shape: one("60s"),
        flag: Flag::Run,
        help: "How old a leak must be for that",
        ..DURATION
    },
    Setting {
        key: "auto_reclaim_per_hour",
        shape: one("10"),
        help: "Attempts in an hour, up to 1,000",
        ..PLAIN
    },
    Setting {
        key: "auto_reclaim_breaker",
        shape: one("5"),
        help: "Leaks of this many containers at once stop it. From 2 to 1,000",
        ..PLAIN
    },
    Setting {
        key: "auto_reclaim_start",
        shape: one("disabled"),
        help: "If enabled, it then starts the container whose last start has failed on that port",
        ..WORD
    },
    Setting {
        key: "auto_reclaim_pause_file",
        shape: one("/etc/portleak/paused"),
        help: "It pauses while this file exists",
        ..PLAIN
    },
    Setting {
        key: "history_dir",
        shape: one("/var/lib/portleak"),
        flag: Flag::Run,
        value_name: "DIR",
        is_common: true,
        help: "Where to keep the history, or off",
        more: "Open alerts are kept there too",
        ..PLAIN
    },
    Setting { key: "history_mib", shape: one("32"), help: "The history's size, up to 256 MiB", ..PLAIN },
    Setting {
        key: "history_age",
        shape: one("30d"),
        help: "Its age, from an hour to ten years. For M, write min or months",
        ..WORD
    },
    Setting {
        key: "grace",
        shape: one("10s"),
        flag: Flag::Judging,
        is_common: true,
        help: "How long a socket may outlive its container",
        more: "Up to 24h",
        ..DURATION
    },
    Setting {
        key: "forward_grace",
        shape: one("60s"),
        flag: Flag::Judging,
        is_common: true,
        help: "The same for a NAT rule or a UDP flow",
        ..DURATION
    },
    Setting {
        key: "interval",
        shape: one("15s"),
        flag: Flag::Run,
        help: "The longest time between two looks",
        more: "At most 5s if the exit or cgroup probe is down",
        ..DURATION
    },
    Setting {
        key: "engine",
        shape: Shape::List { begins_value: values::begins_engine },
        flag: Flag::Judging,
        value_name: "KIND=SOCKET",
        help: "An engine whose socket is not found by itself; KIND is docker, containerd or cri",
        ..PLAIN
    },
    Setting {
        key: "state_dir",
        shape: one("/run/portleak"),
        flag: Flag::Everywhere,
        value_name: "DIR",
        help: "The agent's state and control socket",
        ..PLAIN
    },
    Setting {
        key: "node_name",
        flag: Flag::Run,
        value_name: "NAME",
        help: "What to call this node",
        when_empty: "the host name",
        spell: values::node_name,
        ..PLAIN
    },
    Setting {
        key: "ignore_port",
        shape: LIST,
        flag: Flag::Run,
        value_name: "PORT",
        is_common: true,
        help: "Never judge these ports: 80, 53/udp, 8000-8099",
        ..WORD
    },
    Setting {
        key: "ignore_container",
        shape: LIST,
        flag: Flag::Run,
        value_name: "NAME",
        help: "Never judge the ports of these containers or pods; * stands for any text",
        more: "An id will do",
        ..PLAIN
    },
    Setting {
        key: "ignore_namespace",
        shape: LIST,
        flag: Flag::Run,
        value_name: "NAME",
        help: "Never judge the ports of pods in these namespaces",
        more: "Also with *",
        ..PLAIN
    },
    Setting {
        key: "allow_exposed",
        shape: LIST,
        flag: Flag::Run,
        value_name: "PORT",
        help: "These ports are meant to get past the firewall, so the metric leaves them out",
        ..WORD
    },
    Setting {
        key: "disable_hooks",
        shape: LIST,
        flag: Flag::Run,
        value_name: "HOOK",
        help: "Do without these: bind, listen, release, exit, cgroup, drops, iterator, fentry, all",
        more: "Without fentry it uses the fallback hooks",
        ..WORD
    },
    Setting {
        key: "log_level",
        shape: one("info"),
        flag: Flag::Judging,
        value_name: "LEVEL",
        help: "error, warn, info or debug",
        ..WORD
    },
    Setting {
        key: "kubernetes_events",
        shape: one("disabled"),
        help: "If enabled, the agent writes Events",
        ..WORD
    },
    Setting { key: "node_condition", shape: one("disabled"), help: "It also sets a node condition", ..WORD },
    Setting {
        key: "read_group",
        help: "A group, by name or number, whose members may ask the agent without root, read only",
        ..PLAIN
    },
    Setting {
        key: "read_key_file",
        help: "The key of kubectl portleak, which gets no answer without one",
        ..PLAIN
    },
];
