//! `/metrics`. Gauges are read from the ledger at each scrape, so a series cannot outlive its leak.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
pub use prometheus_text::CONTENT_TYPE;

use super::counters::Counters;
use crate::model::{
    Blocked, Breakage, EVENT_NAMES, EventCounts, Kind, LeakSummary, Owner, PortRange, PortSet, Protocol,
    Stop, Tally, Usage, text,
};
use crate::report::Gauges;

/// Leaks or broken ports past this many have no series of their own, and are only counted.
const MAX_WITH_SERIES: usize = 200;

/// Everything that a scrape shows.
pub struct Scrape<'a> {
    pub gauges: Gauges<'a>,
    pub counters: &'a Counters,
    pub events: EventCounts,
    pub webhooks: Tally,
    /// `None` unless Events are on.
    pub kubernetes: Option<Tally>,
    /// `None` unless the automatic mode is on for some kind. Within that, why it is stopped.
    pub auto_reclaim: Option<Option<Stop>>,
    /// `None` where no history is kept.
    pub is_history_written: Option<bool>,
    pub last_look_took: Duration,
    pub usage: Usage,
    pub is_state_saved: bool,
    pub log_lines_dropped: u64,
    pub version: &'a str,
}

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
enum Value {
    Count(u64),
    Seconds(f64),
    Histogram(Histogram),
}

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, Value)>,
}

#[derive(Debug, Default)]
struct Families(Vec<Family>);

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.to_owned())]
}

fn count(number: usize) -> Value {
    Value::Count(number as u64)
}

/// The format escapes quotes, backslashes and newlines, and would pass any other control through.
fn untrusted(name: Option<&str>) -> String {
    name.unwrap_or_default().split('\n').map(text::plain).collect::<Vec<_>>().join("\n")
}

fn port(ports: PortRange) -> Labels {
    vec![("protocol", ports.protocol.to_string()), ("port", ports.first.to_string())]
}

fn described(ports: PortRange, kind: &str, owner: Option<&Owner>) -> Labels {
    let details = [
        ("kind", Some(kind)),
        ("owner_container", owner.map(|own| own.name.as_deref().unwrap_or(own.short_id()))),
        ("owner_pod", owner.and_then(|owner| owner.pod.as_deref())),
        ("owner_namespace", owner.and_then(|owner| owner.namespace.as_deref())),
    ];
    port(ports).into_iter().chain(details.map(|(name, value)| (name, untrusted(value)))).collect()
}

fn seconds(duration: Duration) -> Value {
    Value::Seconds(duration.as_secs_f64())
}

fn alone(value: Value) -> [(Labels, Value); 1] {
    [(Vec::new(), value)]
}

impl Families {
    fn add(
        &mut self,
        kind: MetricType,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, Value)>,
    ) {
        self.0.push(Family { name, help, kind, series: series.into_iter().collect() });
    }
}

impl Scrape<'_> {
    pub fn render(&self) -> String {
        let mut families = Families::default();
        self.leaks(&mut families);
        self.broken(&mut families);
        self.clients(&mut families);
        self.ports(&mut families);
        self.automatic(&mut families);
        self.agent(&mut families);
        let mut registry = Registry::default();
        registry.register_collector(Box::new(families));
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }

    fn leaks(&self, out: &mut Families) {
        let mut leaks: Vec<&LeakSummary> = self.gauges.leaks.iter().collect();
        // A port in two leaks counts for the first kind.
        let ports_where = |is_wanted: &dyn Fn(Kind) -> bool| {
            let leaks = leaks.iter().filter(|leak| is_wanted(leak.kind));
            PortSet::from_iter(leaks.flat_map(|leak| leak.leaked_ports.ranges()).copied()).count()
        };
        let of_kind = |kind: Kind| count(ports_where(&|own| own <= kind) - ports_where(&|own| own < kind));
        let by_kind = Kind::ALL.iter().map(|kind| (label("kind", kind.name()), of_kind(*kind)));
        out.add(Gauge, "portleak_leaks", "Ports that are leaked now.", by_kind);
        let detected = self.counters.detected.iter();
        let detected = detected.map(|(kind, total)| (label("kind", kind.name()), Value::Count(*total)));
        out.add(Counter, "portleak_leaks_detected", "Leaks found, by their kind at the start.", detected);

        // Those that do harm keep their series, and then the oldest, so that no alert comes and goes.
        leaks.sort_by_key(|leak| {
            (
                !(leak.blocking || leak.misroutes_to.is_some() || leak.turned_away > 0),
                leak.since.time,
                leak.ports,
            )
        });
        // A range has the labels of its first port, and no two series may have the same.
        let mut labelled = BTreeSet::new();
        leaks.retain(|leak| labelled.len() < MAX_WITH_SERIES && labelled.insert(leak.ports.first_port()));
        let beyond = alone(count(self.gauges.leaks.len() - leaks.len()));
        let help = "Leaks beyond the cap on series for single leaks.";
        out.add(Gauge, "portleak_leaks_without_series", help, beyond);
        let mut each = |name, help, value: fn(&LeakSummary) -> u64| {
            out.add(
                Gauge,
                name,
                help,
                leaks.iter().map(|leak| (port(leak.ports), Value::Count(value(leak)))),
            );
        };
        let help = "When the port was first judged leaked.";
        each("portleak_leak_start_timestamp_seconds", help, |leak| leak.since.unix_millis / 1000);
        let help = "1 if a bind has failed on the leak or it shadows a live claim.";
        each("portleak_leak_blocking", help, |leak| leak.blocking.into());
        let help = "1 if the leak's target now belongs to another container.";
        each("portleak_leak_misrouting", help, |leak| leak.misroutes_to.is_some().into());
        let help = "How many clients the leak has turned away in the last 5 minutes.";
        each("portleak_leak_turned_away", help, |leak| leak.turned_away);
        let help = "How many ports the leak has, from this one on. Over 1 for a range.";
        each("portleak_leak_ports", help, |leak| leak.leaked_ports.count() as u64);
        let info = leaks.iter().map(|leak| {
            let holder = label("holder", &untrusted(leak.holder));
            ([described(leak.ports, leak.kind.name(), leak.owner), holder].concat(), Value::Count(1))
        });
        out.add(Gauge, "portleak_leak_info", "The leak's kind, dead owner and holder.", info);
        let blocked = leaks.iter().flat_map(|leak| leak.blocked.iter().map(|blocked| (leak.ports, blocked)));
        let blocked = blocked.take(MAX_WITH_SERIES).map(|(ports, Blocked { namespace, pod, container })| {
            let names =
                [("blocked_container", container), ("blocked_pod", pod), ("blocked_namespace", namespace)];
            let names = names.map(|(label, name)| (label, untrusted(name.as_deref())));
            (port(ports).into_iter().chain(names).collect(), Value::Count(1))
        });
        out.add(
            Gauge,
            "portleak_leak_blocked_info",
            "A pod or container that the leak keeps from its port.",
            blocked,
        );
    }

    fn broken(&self, out: &mut Families) {
        let broken = || self.gauges.broken.iter();
        let of_kind = |kind: Breakage| {
            count(PortSet::from_iter(broken().filter(|it| it.kind == kind).map(|it| it.ports)).count())
        };
        let by_kind = Breakage::ALL.iter().map(|kind| (label("kind", kind.name()), of_kind(*kind)));
        let help = "Published ports of live containers that traffic does not reach.";
        out.add(Gauge, "portleak_broken_ports", help, by_kind);
        let series =
            broken().take(MAX_WITH_SERIES).map(|it| described(it.ports, it.kind.name(), Some(it.owner)));
        let info = BTreeSet::from_iter(series).into_iter().map(|labels| (labels, Value::Count(1)));
        out.add(Gauge, "portleak_broken_port_info", "The broken port's kind and live owner.", info);
    }

    fn clients(&self, out: &mut Families) {
        let turned_away = self.gauges.turned_away.iter().map(|(dialled, reason, total)| {
            ([port((*dialled).into()), label("reason", reason)].concat(), Value::Count(*total))
        });
        let help = "Real clients' attempts that failed, by the host port that they dialled.";
        out.add(Counter, "portleak_turned_away", help, turned_away);
        let bypassed = self.gauges.bypassed_ports.into_iter().flat_map(|ports| alone(count(ports)));
        let help = "Forwarded ports that clients reach although the host's input rules would stop them.";
        out.add(Gauge, "portleak_firewall_bypassed_ports", help, bypassed);
    }

    fn ports(&self, out: &mut Families) {
        let with_protocol =
            |protocol: Protocol, other: Labels| [label("protocol", protocol.name()), other].concat();
        let ports = self.gauges.ports.iter().map(|((protocol, state), ports)| {
            (with_protocol(*protocol, label("state", state.name())), count(*ports))
        });
        let help = "Ports that are taken, by the worst state among their claims.";
        out.add(Gauge, "portleak_ports", help, ports);
        let refused = self.counters.refused_binds.iter().map(|((protocol, by_leak), total)| {
            let blocker = label("blocker", if *by_leak { "leak" } else { "live" });
            (with_protocol(*protocol, blocker), Value::Count(*total))
        });
        let help = "Binds refused with EADDRINUSE, by what had the port.";
        out.add(Counter, "portleak_bind_conflicts", help, refused);
        let by_port = self.counters.failed_binds.iter().map(|((protocol, port), total)| {
            let port = label("port", &port.map_or("other".to_owned(), |port| port.to_string()));
            (with_protocol(*protocol, port), Value::Count(*total))
        });
        out.add(Counter, "portleak_failed_binds", "Binds refused with EADDRINUSE, by port.", by_port);
        let releases = self.counters.releases.iter();
        let releases =
            releases.map(|(claim, times)| (label("claim", claim.name()), Value::Histogram(times.clone())));
        let help = "Time from a container's death to the release of a claim that did not leak.";
        out.add(MetricType::Histogram, "portleak_port_release_seconds", help, releases);
        let graces =
            self.gauges.graces.iter().map(|(claim, grace)| (label("claim", claim.name()), seconds(*grace)));
        out.add(Gauge, "portleak_grace_seconds", "How long a claim may outlive its owner.", graces);
    }

    fn automatic(&self, out: &mut Families) {
        let acts = self.counters.auto_reclaims.iter().map(|((kind, outcome), total)| {
            ([label("kind", kind.name()), label("outcome", outcome.name())].concat(), Value::Count(*total))
        });
        out.add(
            Counter,
            "portleak_auto_reclaims",
            "What automatic reclaim did about a leak, or why it did nothing.",
            acts,
        );
        let vetoes = self.counters.vetoes.iter();
        let vetoes = vetoes.map(|(sign, total)| (label("sign", sign.name()), Value::Count(*total)));
        out.add(Counter, "portleak_reclaim_vetoes", "Reclaims that a sign of life has stopped.", vetoes);
        let causes = Stop::ALL.iter().filter_map(|cause| {
            Some((label("cause", cause.name()), Value::Count((self.auto_reclaim? == Some(*cause)).into())))
        });
        out.add(
            Gauge,
            "portleak_auto_reclaim_stopped",
            "1 for what keeps automatic reclaim from acting.",
            causes,
        );
    }

    fn agent(&self, out: &mut Families) {
        let by_event = |totals: [u64; 4]| {
            EVENT_NAMES.map(|name| label("event", name)).into_iter().zip(totals.map(Value::Count))
        };
        out.add(Counter, "portleak_events", "Events that the probes have seen.", by_event(self.events.seen));
        let help = "Events that did not fit the ring buffer or a map.";
        out.add(Counter, "portleak_events_lost", help, by_event(self.events.lost));
        let sources = || self.gauges.sources.iter().map(|health| (label("source", &health.source), health));
        let up = sources().map(|(labels, health)| (labels, Value::Count(health.failure.is_none().into())));
        out.add(Gauge, "portleak_source_up", "1 if the source works.", up);
        let unsupported =
            sources().filter(|(_, it)| it.failure.as_ref().is_some_and(|it| it.is_kernels_limit));
        let help = "1 for each source that is down because the kernel allows no more.";
        out.add(
            Gauge,
            "portleak_source_unsupported",
            help,
            unsupported.map(|(labels, _)| (labels, count(1))),
        );
        let readers = sources().filter(|(_, health)| !health.source.starts_with("probe_"));
        let unreadable = readers.map(|(labels, health)| (labels, count(health.unreadable.len())));
        let help = "Rules, cgroups or files that the source met and could not read.";
        out.add(Gauge, "portleak_unreadable", help, unreadable);
        let by_result = |Tally { delivered, failed, dropped }| {
            let calls = [("delivered", delivered), ("failed", failed), ("dropped", dropped)];
            calls.map(|(result, total)| (label("result", result), Value::Count(total)))
        };
        let help = "Webhook calls delivered, attempts failed and calls dropped.";
        out.add(Counter, "portleak_webhook_calls", help, by_result(self.webhooks));
        let help = "Calls to the API server that worked or failed, and Events that were dropped.";
        out.add(Counter, "portleak_kubernetes_calls", help, self.kubernetes.into_iter().flat_map(by_result));
        let written = self.is_history_written.into_iter().flat_map(|it| alone(Value::Count(it.into())));
        out.add(
            Gauge,
            "portleak_history_written",
            "1 unless the last attempt to add to the history has failed.",
            written,
        );
        let help = "1 unless the last attempt to save the state has failed.";
        out.add(Gauge, "portleak_state_saved", help, alone(Value::Count(self.is_state_saved.into())));
        let help = "Lines left out of the log because standard error was not read.";
        out.add(Counter, "portleak_log_lines_dropped", help, alone(Value::Count(self.log_lines_dropped)));
        let version = [(label("version", self.version), Value::Count(1))];
        out.add(Gauge, "portleak_build_info", "The agent's version.", version);
        let (took, cpu) = (alone(seconds(self.last_look_took)), alone(seconds(self.usage.cpu)));
        let [resident, started] = [self.usage.resident_bytes, self.usage.started_unix].map(Value::Count);
        out.add(Gauge, "portleak_census_duration_seconds", "How long the last look took.", took);
        out.add(Counter, "process_cpu_seconds", "CPU time that the agent has used.", cpu);
        out.add(Gauge, "process_resident_memory_bytes", "The agent's resident memory.", alone(resident));
        out.add(Gauge, "process_start_time_seconds", "When the agent started.", alone(started));
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for family in self.0.iter().filter(|family| !family.series.is_empty()) {
            let mut metric = encoder.encode_descriptor(family.name, family.help, None, family.kind)?;
            let encode = |value: &Value, series: MetricEncoder| match (value, family.kind) {
                (Value::Count(count), MetricType::Counter) => ConstCounter::new(*count).encode(series),
                (Value::Seconds(seconds), MetricType::Counter) => ConstCounter::new(*seconds).encode(series),
                (Value::Count(count), _) => ConstGauge::new(*count as i64).encode(series),
                (Value::Seconds(seconds), _) => ConstGauge::new(*seconds).encode(series),
                (Value::Histogram(histogram), _) => histogram.encode(series),
            };
            if let [(labels, value)] = &family.series[..]
                && labels.is_empty()
            {
                encode(value, metric)?;
                continue;
            }
            for (labels, value) in &family.series {
                encode(value, metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}
