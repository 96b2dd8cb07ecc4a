//! The command line. Help, completions and the manual page all come from here.
//!
//! The flags that are settings come from `settings::table`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use crate::model::{PortPattern, State};
use crate::settings::flags;

/// Tells why you cannot have or reach a port, whose it was, and how to mend that.
#[derive(Parser)]
#[command(
    name = "portleak",
    version,
    max_term_width = 100,
    disable_help_flag = true,
    after_help = "\
Examples:
  sudo portleak 80              Who has port 80, and do clients reach it?
  sudo portleak wait 80 443     Return once both can be had
  sudo portleak exposed         What is open to clients outside?
  sudo portleak scan            Is any port leaked?"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The same as -o json. An error is then JSON too
    #[arg(long, global = true, display_order = 99, hide_short_help = true)]
    json: bool,
    /// Print this help; `portleak help COMMAND` has every flag
    #[arg(short, long, global = true, action = ArgAction::HelpShort, display_order = 100)]
    help: Option<bool>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent: trace the kernel, keep the history, serve metrics and alert
    #[command(after_help = "\
Each setting is also a PORTLEAK_* variable and a key of the config file; --check lists them all.

Examples:
  portleak run --listen 0.0.0.0:19642 --webhook slack=https://hooks.slack.com/services/...
  portleak run --auto-reclaim dry-run,stale_forward=on")]
    Run(Box<Run>),

    /// List the leaks, and the published ports that traffic does not reach
    #[command(after_help = "\
Asks the running agent. Without one it looks for itself, and if something is suspect it waits out
the grace.

Exit status: 0 no leaks, 1 leaks, 2 error, 3 none found but not everything could be seen.

Examples:
  portleak scan
  portleak scan -o json | jq -r '.leaks[].port'")]
    Scan(Scan),

    /// List everything that takes a port: sockets, NAT rules and stale flows
    #[command(after_help = "\
Examples:
  portleak ports 80,443 9000-9010 -o wide
  portleak ports --namespace shop --protocol udp")]
    Ports(Ports),

    /// Tell who has a port, what its clients get, and how to mend it
    #[command(after_help = "\
Exit status: 0 no leak, 1 leaked, 2 error, 3 no leak found but not everything could be seen.

Examples:
  portleak why 80
  portleak why 8080 --from 198.51.100.2
  portleak why 53/udp '[::]:443'
  portleak why web
  portleak why nginx.service
  portleak why http://localhost:9000
  portleak why 8080 --in shop/web-0")]
    Why(Why),

    /// List every port that clients outside reach, and those that get past the firewall
    #[command(after_help = "\
Exit status: 0 no surprise, 1 a port is open that --allow lacks or, without that flag, one gets past
the firewall, 2 error, 3 none found but not everything could be seen.

Examples:
  portleak exposed
  portleak exposed --allow 22,80,443,51820/udp")]
    Exposed(Exposed),

    /// Wait until ports can be bound and published
    #[command(after_help = "\
Exit status: 0 ready, 1 the time is up, 2 error, 3 not everything could be seen.

Examples:
  portleak wait --compose && docker compose up -d
  portleak wait 8080 9000-9010 --except 'web*' --timeout 2m
  portleak wait 5432 --listening")]
    Wait(Wait),

    /// Show who had a port and when, who failed to bind it, and its leaks
    #[command(after_help = "\
A TIME is 03:12, '2026-03-01 03:12', 2026-03-01T03:12:00Z, or 2h for two hours ago.

Examples:
  portleak history 8080 --at 03:12
  portleak history web --since 2d")]
    History(History),

    /// Show binds, listens, releases, deaths and leaks as they happen
    #[command(after_help = "\
Examples:
  portleak watch
  portleak watch --port 80 --port 443
  portleak watch --container web -o json")]
    Watch(Watch),

    /// Print the plan that frees a leaked port, and with --yes carry it out
    #[command(after_help = "\
Exit status: 0 done or planned, 1 refused or failed, 2 error.

Examples:
  portleak reclaim 80
  portleak reclaim 80 443 --if-leaked --wait --yes
  portleak reclaim --all --yes")]
    Reclaim(Reclaim),

    /// Check what works on this host, and give the fix for what does not
    #[command(after_help = "\
Exit status: 0 all is well, 1 degraded, 2 error.

Examples:
  portleak doctor")]
    Doctor(Common),

    /// Send each webhook a made-up alert, and its end
    #[command(after_help = "\
Exit status: 0 all have taken it, 1 one has not, 2 error.

Examples:
  portleak test-webhook
  portleak test-webhook --webhook pagerduty=KEY")]
    TestWebhook(TestWebhook),

    /// Print completions for a shell
    #[command(after_help = "\
Examples:
  portleak completions bash > /etc/bash_completion.d/portleak")]
    Completions { shell: clap_complete::Shell },

    /// Print the manual page
    #[command(after_help = "\
Examples:
  portleak man | man -l -")]
    Man,

    /// Print the JSON Schema of all JSON output and of webhook calls
    Schema,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum PortsFormat {
    #[value(alias = "table")]
    Text,
    Wide,
    Json,
}

#[derive(Args)]
pub struct Inside {
    /// Look into the network namespace of this container, pod or process
    #[arg(long = "in", value_name = "NAME|PID")]
    pub inside: Option<String>,
}

#[derive(Args)]
#[command(args = flags::for_test_webhook())]
pub struct TestWebhook {}

#[derive(Args)]
#[command(args = flags::for_judging())]
pub struct Common {
    /// The output's format
    #[arg(short, long, value_enum, default_value = "text", ignore_case = true)]
    pub output: Format,
}

#[derive(Args)]
#[command(args = flags::for_run())]
pub struct Run {
    /// Print the settings in force, and start nothing
    #[arg(long, display_order = 99)]
    pub check: bool,
}

#[derive(Args)]
#[command(args = flags::for_finding_the_agent())]
pub struct Watch {
    /// Only these ports: 80,443 or 9000-9010
    #[arg(long, value_delimiter = ',')]
    pub port: Vec<PortPattern>,
    /// Only this container or pod, by name or id; may be repeated
    #[arg(long, value_name = "NAME")]
    pub container: Vec<String>,
    /// The output's format; json prints one object to a line
    #[arg(short, long, value_enum, default_value = "text", ignore_case = true)]
    pub output: Format,
}

#[derive(Args)]
#[command(args = flags::for_judging())]
pub struct Ports {
    /// Only these ports: 80, 53/udp, 9000-9010
    #[arg(value_delimiter = ',')]
    pub ports: Vec<PortPattern>,
    /// Only tcp, or udp
    #[arg(long, value_parser = ["tcp", "udp"], ignore_case = true, value_delimiter = ',', hide_possible_values = true)]
    pub protocol: Vec<String>,
    /// Only healthy, releasing, unknown or leaked ones
    #[arg(long, value_parser = State::ALL.iter().map(|it| it.name()).collect::<Vec<_>>(), ignore_case = true)]
    #[arg(value_delimiter = ',', hide_possible_values = true)]
    pub state: Vec<String>,
    /// Only those of this container or pod; * stands for any text
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub container: Vec<String>,
    /// Only those of pods in this namespace
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub namespace: Vec<String>,
    #[command(flatten)]
    pub inside: Inside,
    /// text, json, or wide: with user, command, image, age and more
    #[arg(
        short,
        long,
        value_enum,
        default_value = "text",
        ignore_case = true,
        hide_possible_values = true,
        hide_default_value = true
    )]
    pub output: PortsFormat,
    /// Put what wide adds into the JSON too
    #[arg(long)]
    pub details: bool,
    /// The same as naming it
    #[arg(long, hide = true, value_delimiter = ',')]
    pub port: Vec<PortPattern>,
}

#[derive(Args)]
pub struct Scan {
    /// Also exit 1 for a published port that is broken, or that clients do not reach
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Why {
    /// Ports or a URL; or one container, pod, Compose service or systemd unit
    #[arg(value_name = "PORTS|NAME", required = true)]
    pub subject: Vec<String>,
    /// Ask for this client, and not for one outside and one on the host
    #[arg(long, value_name = "ADDRESS|host|NAME")]
    pub from: Option<String>,
    /// Also exit 1 for a port that is broken, or that clients do not reach
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub inside: Inside,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Exposed {
    /// Only what this client reaches
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<IpAddr>,
    /// The ports that are meant to be open: 22,443 or 53/udp. Any other is a surprise
    #[arg(long, value_name = "PORTS", value_delimiter = ',', num_args = 0..)]
    pub allow: Option<Vec<PortPattern>>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Wait {
    /// Such as 80, 53/udp, 9000-9010
    #[arg(required_unless_present = "compose", value_delimiter = ',')]
    pub ports: Vec<PortPattern>,
    /// Also the ports of this Compose project, which its own containers may have
    #[arg(long, value_name = "FILE", num_args = 0..)]
    pub compose: Option<Vec<PathBuf>>,
    /// These containers may have the ports; * stands for any text
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "listening")]
    pub except: Vec<String>,
    /// How long to wait; 0 asks once
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = timeout)]
    pub timeout: Duration,
    /// Wait until they are served, and not until they are free
    #[arg(long)]
    pub listening: bool,
    #[command(flatten)]
    pub inside: Inside,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(args = flags::for_judging())]
pub struct History {
    /// Ports, or the name or id of one container or pod [default: every port]
    #[arg(value_name = "PORTS|NAME")]
    pub subject: Vec<String>,
    /// All that has happened since then
    #[arg(long, value_name = "TIME", conflicts_with = "at")]
    pub since: Option<String>,
    /// Only what was so, or happened, at that time
    #[arg(long, value_name = "TIME")]
    pub at: Option<String>,
    /// The output's format
    #[arg(short, long, value_enum, default_value = "text", ignore_case = true)]
    pub output: Format,
    /// Where the history is [default: where the agent keeps it]
    #[arg(long, value_name = "DIR")]
    pub history_dir: Option<String>,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("what").required(true).args(["ports", "owner", "all"])))]
pub struct Reclaim {
    /// The leaked ports: 80, 53/udp, 9000-9010
    #[arg(value_delimiter = ',')]
    pub ports: Vec<PortPattern>,
    /// Take all the leaked ports of this dead container or pod
    #[arg(long, value_name = "NAME")]
    pub owner: Option<String>,
    /// Take every leak; it is no failure if there is none
    #[arg(long)]
    pub all: bool,
    /// It is no failure if a port is not leaked
    #[arg(long)]
    pub if_leaked: bool,
    /// First wait for a grace that is running to end
    #[arg(long)]
    pub wait: bool,
    /// Then start the container whose last start has failed on the port
    #[arg(long)]
    pub start: bool,
    /// Carry the plan out
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub common: Common,
}

/// A bare number is seconds.
fn timeout(text: &str) -> Result<Duration, String> {
    let duration =
        text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&text.to_lowercase()));
    duration.map_err(|_| "it is not a duration; write it like 60s or 2m".to_owned())
}
