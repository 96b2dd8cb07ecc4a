//! Messages for people. All the ports of one container are one message, and one incident.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::announcer::{Allowance, about, fold};
use crate::model::{
    About, Announcement, BrokenPort, Change, Leak, Open, PortRange, PortSet, Status, Time, digest,
};
use crate::report::alerts::{broken_incident, finish, leak_incident, reclaim_line, with_messages_left_out};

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

#[derive(Clone, Copy)]
enum Trouble<'a> {
    Leak(&'a Leak),
    Broken(&'a BrokenPort),
}

impl Trouble<'_> {
    fn is_broken(&self) -> bool {
        matches!(self, Self::Broken(_))
    }

    fn ports(&self) -> PortRange {
        match self {
            Self::Leak(leak) => leak.ports(),
            Self::Broken(broken) => broken.ports(),
        }
    }

    fn open(&self, node: &str) -> Open {
        let who = match self {
            Self::Leak(Leak { owner: Some(owner), .. }) | Self::Broken(BrokenPort { owner, .. }) => {
                owner.id.to_string()
            }
            Self::Leak(leak) => leak.ports().to_string(),
        };
        let incident = format!("portleak-{}", digest(&format!("{node} {} {who}", self.is_broken())));
        Open { is_broken: self.is_broken(), ports: self.ports(), incident, call: None }
    }

    fn is_harmful(&self) -> bool {
        match self {
            Self::Leak(leak) => leak.blocking || leak.misroutes_to.is_some(),
            Self::Broken(_) => true,
        }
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
        let troubles = leaks.iter().map(Trouble::Leak).chain(broken.iter().map(Trouble::Broken));
        let open = troubles.map(|it| ((it.is_broken(), it.ports()), it.open(&node))).collect();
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
                    (News::Begun, Trouble::Leak(leak))
                }
                Change::LeakEnded(leak) => (News::Over, Trouble::Leak(leak)),
                Change::PortBroke(broken) => (News::Begun, Trouble::Broken(broken)),
                Change::PortRecovered(broken) => (News::Over, Trouble::Broken(broken)),
                Change::AutoReclaim(it) => {
                    let text = reclaim_line(&self.node, &it.leak, &it.act);
                    remarks.push(self.message(News::Remark, String::new(), text, &[Trouble::Leak(&it.leak)]));
                    continue;
                }
                _ => continue,
            };
            let key = (trouble.is_broken(), trouble.ports());
            let open = self.open.remove(&key).unwrap_or_else(|| trouble.open(&self.node));
            let incident = open.incident.clone();
            if news == News::Begun {
                self.open.insert(key, open);
            }
            groups.entry((news, incident)).or_default().push(trouble);
        }
        let messages = groups.into_iter().filter_map(|((news, incident), troubles)| {
            let mut ports: PortSet = troubles.iter().map(Trouble::ports).collect();
            if news == News::Over {
                let earlier = self.ended.remove(&incident).unwrap_or_default();
                ports = ports.ranges().iter().chain(earlier.ranges()).copied().collect();
                if self.open.values().any(|open| open.incident == incident) {
                    self.ended.insert(incident, ports);
                    return None;
                }
            }
            let status = if news == News::Over { Status::Resolved } else { Status::Firing };
            let text = match troubles.iter().rev().max_by_key(|it| it.is_harmful())? {
                Trouble::Leak(leak) => leak_incident(status, &self.node, ports, leak),
                Trouble::Broken(broken) => broken_incident(status, &self.node, ports, broken),
            };
            Some(self.message(news, incident, text, &troubles))
        });
        messages.chain(remarks).collect()
    }

    /// For a chat, where a flood would drown everything else.
    pub fn folded(&mut self, messages: &[Message], now: Time) -> Vec<Message> {
        let kept = fold(&mut self.allowance, messages.iter().map(|message| (1, message)), now).into_iter();
        let with_rest = |(message, folded): (&Message, usize)| match folded {
            0 => message.clone(),
            _ => Message { text: with_messages_left_out(&message.text, folded), ..message.clone() },
        };
        kept.map(with_rest).collect()
    }

    fn message(&self, news: News, incident: String, text: String, troubles: &[Trouble]) -> Message {
        let is_harmful = troubles.iter().any(Trouble::is_harmful);
        let is_about_broken = troubles.iter().any(Trouble::is_broken);
        Message {
            news,
            incident,
            node: self.node.clone(),
            text: finish(text, 0),
            is_harmful,
            is_about_broken,
        }
    }
}
