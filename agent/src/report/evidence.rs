//! The words for evidence and for doubts.

use super::Reporter;
use super::claim_types::recorded;
use super::claim_types::what_leads;
use crate::ledger::state::{Attribution, Claim, Destination, Doubt, Evidence, Ownership, Saved};
use crate::model::{Mapping, Owner, Process, Proxy, Role, RunKey, Serves, State, Time, TunnelDevice};

impl Reporter<'_> {
    pub(super) fn evidence(self, claim: &Claim) -> String {
        let owner = || self.label(claim.attribution.ownership.run());
        match &claim.attribution.evidence {
            Evidence::KernelsOwn => self.kernels_own(claim),
            Evidence::OwnMetrics => "portleak serves its metrics here".to_owned(),
            Evidence::SocketActivation => "the service manager holds it, for socket activation".to_owned(),
            Evidence::KeptForUnit => {
                "the service manager keeps it for a unit that has stored it there".to_owned()
            }
            Evidence::Starting { container, since } => {
                format!("its engine has set it up for {}", self.starting(container.as_ref(), *since))
            }
            Evidence::AddedByHand => {
                let target = claim.mapping().as_ref().map(Mapping::target_in_words).unwrap_or_default();
                format!(
                    "{} to {target}, and was added by hand: no container published it",
                    what_leads(claim, None)
                )
            }
            Evidence::HeldOnHost => match (stray_holder(claim), claim.resource.holders()) {
                (Some(_), _) => "a child of a program that has exited holds it, outside any container",
                (_, [holder]) if matches!(holder.role, Role::UserForwarder { .. }) => {
                    "it is forwarded for one of a user's rootless containers, and nothing shows for which"
                }
                _ => "a process outside any container holds it",
            }
            .to_owned(),
            Evidence::HeldByNobody => {
                "no process holds it: it is the kernel's, or in flight in a Unix socket".to_owned()
            }
            Evidence::HeldByMember(holder) => format!("{holder} of {} holds it", owner()),
            Evidence::HeldForOwner(holder) => match claim.attribution.ownership {
                Ownership::Dead(None) => format!("{holder} holds it for a container that is gone"),
                Ownership::Unowned
                    if let Role::Proxy(Proxy { serves: Serves::Instance { name, .. }, .. }) =
                        &holder.role =>
                {
                    format!("{holder} holds it for the running instance {name}")
                }
                Ownership::Unowned | Ownership::Unknown(_) => format!("{holder} holds it"),
                _ => format!("{holder} holds it for {}", owner()),
            },
            Evidence::LivesOn(holder) => match &holder.own_cgroup {
                Some(own) => format!("{holder} holds it, and lives in the cgroup {}", own.name),
                None => format!("{holder} holds it, in a sandbox that nothing shows to be dead"),
            },
            Evidence::OutlivedOwner(holder) => format!("{holder} outlived {}", owner()),
            Evidence::MadeInOwner(Some(holder)) => {
                format!("{holder} holds a socket that was made in {}", owner())
            }
            Evidence::MadeInOwner(None) => {
                format!("a socket made in {} is in flight in a Unix socket", owner())
            }
            Evidence::OpenedForOwner(Some(holder)) => {
                format!("{holder} holds a socket that was opened for {}", owner())
            }
            Evidence::OpenedForOwner(None) => {
                format!("a socket opened for {} is in flight in a Unix socket", owner())
            }
            Evidence::Leads { proxy, to } => {
                let target = claim.mapping().as_ref().map(Mapping::target_in_words).unwrap_or_default();
                format!(
                    "{} to {target}, which {}",
                    what_leads(claim, proxy.as_deref()),
                    self.destination(claim, *to)
                )
            }
            Evidence::Recorded => claim.reservation().map(recorded).unwrap_or_default(),
            Evidence::Lacking(doubt) => self.doubt(doubt),
            Evidence::InWords(words) => words.clone(),
        }
    }

    pub(super) fn starting(self, container: Option<&Owner>, since: Time) -> String {
        let container = container.map_or("a container".to_owned(), Owner::to_string);
        format!(
            "{container}, which has been starting since {} or earlier",
            self.ledger.now().at(since).timestamp()
        )
    }

    fn kernels_own(self, claim: &Claim) -> String {
        let Some(tunnel) = claim.tunnel() else {
            return "the kernel itself has it, for a tunnel or an in-kernel server".to_owned();
        };
        let purpose = match &tunnel.device {
            Some(TunnelDevice { kind, name, is_certain: true }) => format!("for the {kind} device {name}"),
            Some(TunnelDevice { kind, name, .. }) => format!("probably for the {kind} device {name}"),
            None => "for a tunnel or an in-kernel server".to_owned(),
        };
        let maker = tunnel.maker.as_ref().map(|maker| format!(" that {} made", self.ledger.identify(maker)));
        format!("the kernel itself has it, {purpose}{}", maker.unwrap_or_default())
    }

    fn destination(self, claim: &Claim, to: Destination) -> String {
        match to {
            Destination::Owner => return format!("is {}", self.label(claim.attribution.ownership.run())),
            Destination::OtherContainer(key) => return format!("now belongs to {}", self.label(Some(key))),
            Destination::NoContainer => "no container has",
            Destination::ForwardingNamespace => "is a network namespace that passes traffic on",
            Destination::WaitingNamespace => "is a network namespace that may be waiting for its task",
            Destination::Host => "is this host, or a machine or a router on it",
            Destination::OtherMachine => "is another machine",
            Destination::HostProcess => "a process outside any container has",
        }
        .to_owned()
    }

    pub(super) fn doubt(self, doubt: &Doubt) -> String {
        match doubt {
            Doubt::ProcessesUnseen => "not every process is visible",
            Doubt::CgroupRemoved => {
                "it was made in a cgroup that has been removed, which may have been a container's"
            }
            Doubt::MayBeTunnel => {
                "no process holds it, and only the BPF iterator can tell a tunnel's socket from one in flight"
            }
            Doubt::HeldOutOfSight => {
                "no process in this PID namespace holds it, and those outside share its network"
            }
            Doubt::ProxyUnreadable(holder) => return format!("cannot tell which container {holder} is for"),
            Doubt::MayBePublishedBy(key) => {
                return format!(
                    "its engine has not said whether {} publishes this port",
                    self.label(Some(*key))
                );
            }
            Doubt::AddressMayBeHidden => "a sandbox or a virtual machine on that bridge may have the address",
            Doubt::AddressIsOffHost => {
                "the route to that address leaves this host, so another machine may have it"
            }
            Doubt::NamespacesUnreadable => "the namespaces that have no process cannot be read",
            Doubt::NamespaceClosed => {
                "a network namespace with no process in sight has the address, and portleak cannot see \
                 whether it is in use"
            }
            Doubt::ExitToldOnce => "its engine has said only once that the container has exited",
            Doubt::SandboxEngineSilent => {
                "CRI-O does not answer, and only it knows whether the pod is still there"
            }
            Doubt::TooManyLeaks => "portleak keeps no more leaks than it has, so free some of those first",
            Doubt::InWords(words) => words,
        }
        .to_owned()
    }

    /// Why a claim is unknown, or which rule has it ignored.
    pub(super) fn reason(self, claim: &Claim) -> Option<String> {
        match (claim.ignored_by, &claim.attribution.ownership, &claim.attribution.doubt) {
            (Some(setting), ..) => Some(format!("ignored by {setting}")),
            _ if claim.state != State::Unknown => None,
            (_, Ownership::Unknown(doubt), _) | (.., Some(doubt)) => Some(self.doubt(doubt)),
            _ => Some("the last look was not complete".to_owned()),
        }
    }

    /// What the ledger carries over a restart. The state file has evidence and doubts as words.
    pub fn saved(self) -> Saved {
        let mut saved = self.ledger.save();
        for claim in &mut saved.claims {
            claim.attribution.evidence = Evidence::InWords(self.evidence(claim));
            let Attribution { ownership, doubt, .. } = &mut claim.attribution;
            let unknown = if let Ownership::Unknown(doubt) = ownership { Some(doubt) } else { None };
            for doubt in doubt.iter_mut().chain(unknown) {
                *doubt = Doubt::InWords(self.doubt(doubt));
            }
        }
        saved
    }

    pub(super) fn label(self, run: Option<RunKey>) -> String {
        match run.and_then(|key| self.ledger.runs().get(key)) {
            Some(run) if self.ledger.runs_again(run) => format!("the previous run of {}", run.owner),
            Some(run) => run.owner.to_string(),
            None => "a container".to_owned(),
        }
    }
}

/// The first of a socket's holders, if the program that started it has exited.
pub(super) fn stray_holder(claim: &Claim) -> Option<&Process> {
    let first = claim.resource.holders().iter().min_by_key(|holder| (holder.key.started, holder.key.pid))?;
    (first.is_stray && claim.attribution.evidence == Evidence::HeldOnHost).then_some(first)
}
