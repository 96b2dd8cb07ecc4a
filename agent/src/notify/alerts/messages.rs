//! Messages for people. All the ports of one container are one message, and one incident.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::announcer::{Allowance, about, finish, fold, harm_line, reclaim_line};
use crate::model::{
    About, Announcement, BrokenPort, Change, Leak, Open, Owner, PortRange, PortSet, Status, Time, digest,
    text,
};

/// The ends of so many fit in a sink's queue, beside what waits there.
const MAX_CALLS_KEPT: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    Over,
    Begun,
    /// It neither opens nor closes an incident.
    Remark,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub news: News,
    /// The same for all messages about one container's leaks, or about its broken ports.
    pub incident: String,
    pub node: String,
    pub text: String,
    pub is_harmful: bool,
    pub is_about_broken: bool,
}

/// A leak or a broken port, as far as a message needs it.
struct Trouble<'a> {
    is_broken: bool,
    ports: PortRange,
    owner: Option<&'a Owner>,
    leak: Option<&'a Leak>,
    kind: &'static str,
}

impl<'a> Trouble<'a> {
    fn of_leak(leak: &'a Leak) -> Self {
        Self {
            is_broken: false,
            ports: leak.ports(),
            owner: leak.owner.as_ref(),
            leak: Some(leak),
            kind: leak.kind.name(),
        }
    }

    fn of_broken(broken: &'a BrokenPort) -> Self {
        Self {
            is_broken: true,
            ports: broken.ports(),
            owner: Some(&broken.owner),
            leak: None,
            kind: broken.kind.name(),
        }
    }

    fn incident(&self, node: &str) -> String {
        let who = self.owner.map_or(self.ports.to_string(), |owner| owner.id.to_string());
        format!("portleak-{}", digest(&format!("{node} {} {who}", self.is_broken)))
    }

    fn open(&self, node: &str) -> Open {
        Open { is_broken: self.is_broken, ports: self.ports, incident: self.incident(node), call: None }
    }

    fn is_harmful(&self) -> bool {
        self.leak.is_none_or(|leak| leak.blocking || leak.misroutes_to.is_some())
    }
}

pub struct Messenger {
    node: String,
    /// The incident of each open leak or broken port, since its owner may get a name later.
    open: BTreeMap<(bool, PortRange), Open>,
    /// The ports of incidents that are partly over.
    ended: BTreeMap<String, PortSet>,
    allowance: Allowance,
}

impl Messenger {
    /// With what was open when the agent last ran.
    pub fn new(node: String, leaks: &[Leak], broken: &[BrokenPort]) -> Self {
        let troubles = leaks.iter().map(Trouble::of_leak).chain(broken.iter().map(Trouble::of_broken));
        let open = troubles.map(|it| ((it.is_broken, it.ports), it.open(&node))).collect();
        let mut messenger = Self { node, open, ended: BTreeMap::new(), allowance: Allowance::default() };
        let calls =
            leaks.iter().map(about).chain(broken.iter().map(|it| About::Broken(Box::new(it.clone()))));
        messenger.keep(calls.take(MAX_CALLS_KEPT));
        messenger
    }

    pub fn open(&self) -> impl Iterator<Item = &Open> {
        self.open.values()
    }

    /// Goes on under the keys that an earlier agent of this boot gave. Returns what is open no more.
    pub fn resume(&mut self, mut earlier: Vec<Open>) -> Vec<Open> {
        earlier.retain(|it| {
            let Some(own) = self.open.get_mut(&(it.is_broken, it.ports)) else { return true };
            own.clone_from(it);
            false
        });
        earlier
    }

    /// To be called after [`Self::messages`], for the same changes.
    pub fn keep_calls(&mut self, announcements: &[Announcement]) {
        self.keep(announcements.iter().filter(|it| it.status == Status::Firing).map(|it| it.about.clone()));
    }

    fn keep(&mut self, calls: impl Iterator<Item = About>) {
        let mut kept = self.open.values().filter(|open| open.call.is_some()).count();
        for call in calls {
            if let Some(open) = self.open.get_mut(&(matches!(call, About::Broken(_)), call.ports()))
                && (open.call.is_some() || kept < MAX_CALLS_KEPT)
            {
                kept += usize::from(open.call.is_none());
                open.call = Some(Arc::new(call));
            }
        }
    }

    pub fn messages(&mut self, changes: &[Change]) -> Vec<Message> {
        let (mut groups, mut remarks) = (BTreeMap::<(News, String), Vec<Trouble>>::new(), Vec::new());
        for change in changes {
            let (news, trouble) = match change {
                Change::LeakStarted(leak) | Change::LeakWorsened(leak, _) => {
                    (News::Begun, Trouble::of_leak(leak))
                }
                Change::LeakEnded(leak) => (News::Over, Trouble::of_leak(leak)),
                Change::PortBroke(broken) => (News::Begun, Trouble::of_broken(broken)),
                Change::PortRecovered(broken) => (News::Over, Trouble::of_broken(broken)),
                Change::AutoReclaim(it) => {
                    let text = reclaim_line(&self.node, &it.leak, &it.act);
                    remarks.push(self.message(
                        News::Remark,
                        String::new(),
                        text,
                        &[Trouble::of_leak(&it.leak)],
                    ));
                    continue;
                }
                _ => continue,
            };
            let key = (trouble.is_broken, trouble.ports);
            let open = self.open.remove(&key).unwrap_or_else(|| trouble.open(&self.node));
            let incident = open.incident.clone();
            if news == News::Begun {
                self.open.insert(key, open);
            }
            groups.entry((news, incident)).or_default().push(trouble);
        }
        let messages = groups.into_iter().filter_map(|((news, incident), troubles)| {
            let mut ports: PortSet = troubles.iter().map(|it| it.ports).collect();
            if news == News::Over {
                let earlier = self.ended.remove(&incident).unwrap_or_default();
                ports = ports.ranges().iter().chain(earlier.ranges()).copied().collect();
                if self.open.values().any(|open| open.incident == incident) {
                    self.ended.insert(incident, ports);
                    return None;
                }
            }
            let text = self.words(news, &ports, &troubles)?;
            Some(self.message(news, incident, text, &troubles))
        });
        let messages: Vec<Message> = messages.collect();
        [messages, remarks].concat()
    }

    /// For a chat, where a flood would drown everything else.
    pub fn folded(&mut self, messages: &[Message], now: Time) -> Vec<Message> {
        let kept = fold(&mut self.allowance, messages.iter().map(|message| (1, message)), now).into_iter();
        let with_rest = |(message, folded): (&Message, usize)| match folded {
            0 => message.clone(),
            _ => Message {
                text: format!(
                    "{} {} left out; see portleak scan.",
                    message.text,
                    text::count(folded, "further message")
                ),
                ..message.clone()
            },
        };
        kept.map(with_rest).collect()
    }

    fn message(&self, news: News, incident: String, text: String, troubles: &[Trouble]) -> Message {
        let (is_harmful, is_about_broken) =
            (troubles.iter().any(Trouble::is_harmful), troubles.iter().any(|it| it.is_broken));
        Message {
            news,
            incident,
            node: self.node.clone(),
            text: finish(text, 0),
            is_harmful,
            is_about_broken,
        }
    }

    fn words(&self, news: News, ports: &PortSet, troubles: &[Trouble]) -> Option<String> {
        let worst = troubles.iter().rev().max_by_key(|it| it.is_harmful())?;
        let (node, kind, port) = (&self.node, worst.kind, worst.ports.first_port());
        let these_are = if ports.count() > 1 {
            format!("Ports {ports} on {node} are")
        } else {
            format!("Port {ports} on {node} is")
        };
        let owner = worst.leak.map(Leak::owner_in_words).or(worst.owner.map(Owner::to_string))?;
        Some(match (news, worst.leak) {
            (News::Over, Some(_)) => format!("{these_are} no longer leaked by {owner}."),
            (News::Over, None) => format!("{these_are} no longer broken for {owner}."),
            (_, None) => format!(
                "{these_are} broken ({kind}): traffic does not reach {owner}. Next: portleak why {port}"
            ),
            (_, Some(leak)) => {
                let astray = leak
                    .misroutes_to
                    .as_ref()
                    .map(|other| format!(" Its traffic goes to {other}."))
                    .unwrap_or_default();
                format!(
                    "{these_are} leaked ({kind}): {owner} is dead.{}{astray} Next: portleak why {port}",
                    harm_line(leak)
                )
            }
        })
    }
}
