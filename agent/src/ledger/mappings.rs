//! Whose is a rule or a proxy that leads to an address?

use std::time::Duration;

use super::claim::{Claim, Finding, Standing, Tie};
use super::run::{Run, RunKey};
use super::scene::{Crio, Scene};
use crate::model::{ClaimType, Dialect, Forward, Kind, Mapping, Owner, RuleOwner, Runtime, Time};

/// No engine takes this long from launching a proxy to starting its container.
const LONGEST_START: Duration = Duration::from_secs(120);
/// A mapping first seen this soon after a death was there before it.
const JUST_DIED: Duration = Duration::from_secs(5);

pub struct Lead<'a> {
    pub mapping: Mapping,
    /// The engine that makes such things, where only one does.
    pub maker: Option<Runtime>,
    pub mark: Option<&'a RuleOwner>,
    /// When its process started.
    pub made: Option<Time>,
}

pub fn judge_forward(scene: &Scene, claim: &Claim, forward: &Forward) -> Finding {
    let maker = match forward.rule.dialect {
        Dialect::Docker => Some(Runtime::Docker),
        Dialect::Netavark => Some(Runtime::Podman),
        Dialect::Crio => Some(Runtime::CriO),
        Dialect::Portmap => None,
    };
    let lead = Lead { mapping: forward.mapping, maker, mark: forward.rule.owner.as_ref(), made: None };
    let pod = match lead.mark {
        Some(RuleOwner::Crio { pod: Some(pod), .. }) => format!(" for pod {}/{}", pod.namespace, pod.name),
        _ => String::new(),
    };
    let finding = follow(scene, claim, &lead, &format!("a rule{pod} in {}", forward.rule.place));
    Finding { kind: Some(Kind::StaleForward), ..finding }
}

/// Whether the rule itself says that it is a live container's.
pub fn names_live_container(scene: &Scene, forward: &Forward) -> bool {
    forward.rule.owner.as_ref().is_some_and(|mark| named_live(scene, mark, &forward.mapping).is_some())
}

/// `subject` is what forwards, for the evidence.
pub fn follow(scene: &Scene, claim: &Claim, lead: &Lead, subject: &str) -> Finding {
    let target = lead.mapping.target;
    let mut finding = owner_of(scene, claim, lead);
    let tenant = scene.tenants(target.ip()).next();
    if finding.standing.is_dead() {
        finding.misroutes_to = tenant.map(|(key, _)| key);
    }
    let which = match (&finding.standing, tenant) {
        (Standing::Live(_), _) => format!("which is {}", scene.label(&finding.standing)),
        (Standing::Unowned, _) => "which a process outside any container has".to_owned(),
        (_, Some((_, run))) => format!("which now belongs to {}", run.owner),
        (_, None) => "which no container has".to_owned(),
    };
    let evidence = format!("{subject} forwards to {target}, {which}").into();
    Finding { evidence, target: Some(target), engine: lead.maker, ..finding }
}

fn found(standing: Standing, tie: Tie) -> Finding {
    Finding { standing, tie, ..Finding::default() }
}

fn owner_of(scene: &Scene, claim: &Claim, lead: &Lead) -> Finding {
    let (mapping, address) = (&lead.mapping, lead.mapping.target.ip());
    let publisher =
        scene.publishers(mapping.port()).find(|(_, run)| run.is_alive() && run.publishes(mapping));
    let adopter = publisher
        .or_else(|| scene.tenants(address).find(|(key, run)| scene.shows_published(*key, run, mapping)));
    if let Some((key, run)) = adopter {
        // A sibling that was itself placed by its address alone confirms nothing.
        let disowned =
            publisher.is_none() && lead.mark.is_none() && run.is_listed_by(lead.maker, claim.first_seen);
        if !disowned {
            return found(Standing::Live(key), if publisher.is_some() { Tie::Engine } else { Tie::Address });
        }
    }
    if let Some(key) = lead.mark.and_then(|mark| named_live(scene, mark, mapping)) {
        return found(Standing::Live(key), Tie::Engine);
    }
    let remembered = claim.memory.owner.and_then(|key| Some((key, scene.runs.get(key)?)));
    let remembered =
        remembered.filter(|(_, run)| claim.memory.tie != Tie::Address || !never_published(run, claim, lead));
    match remembered {
        Some((key, run)) if run.is_alive() => found(Standing::Live(key), claim.memory.tie),
        Some((key, run)) => match heir(scene, claim, run, lead) {
            Some(heir) => found(Standing::Live(heir), Tie::Address),
            None => left_behind(scene, claim, lead, Standing::Dead(Some(key))),
        },
        None => without_history(scene, claim, lead),
    }
}

/// A rule from before a restart under the same id leads to the address that the container had then.
fn named_live(scene: &Scene, mark: &RuleOwner, mapping: &Mapping) -> Option<RunKey> {
    let target = mapping.target.ip();
    let (key, run) = scene.named_by(mark, mapping).into_iter().find(|(_, run)| run.is_alive())?;
    let has_moved =
        !run.addresses.contains(&target) && run.addresses.iter().any(|own| own.is_ipv4() == target.is_ipv4());
    (!has_moved).then_some(key)
}

fn never_published(run: &Run, claim: &Claim, lead: &Lead) -> bool {
    let is_unlisted = run.is_listed_by(lead.maker, claim.first_seen) && !run.publishes(&lead.mapping);
    is_unlisted || lead.made.is_some_and(|made| made + LONGEST_START < run.born)
}

/// A live container in the very namespace that the mapping was made for. Namespace numbers are
/// reused, so it must have been there with the dead one, unless the mapping is for something
/// that outlasts its containers, such as a Nomad allocation.
fn heir(scene: &Scene, claim: &Claim, dead: &Run, lead: &Lead) -> Option<RunKey> {
    let outlasts = claim.memory.tie == Tie::Address && matches!(lead.mark, Some(RuleOwner::Text(_)));
    let shared = |run: &Run| {
        run.netns.is_some() && run.netns == dead.netns && (outlasts || Some(run.born) < dead.last_seen)
    };
    scene.tenants(lead.mapping.target.ip()).find(|(_, run)| shared(run)).map(|(key, _)| key)
}

/// The owner is dead. But an unmarked rule looks just like the one that a successor at the same
/// address would get, so only the engine can tell the two apart.
fn left_behind(scene: &Scene, claim: &Claim, lead: &Lead, standing: Standing) -> Finding {
    let could_be_new = claim.thing.claim_type() == ClaimType::Forward && lead.mark.is_none();
    let successor = scene.tenants(lead.mapping.target.ip()).find(|(_, run)| {
        could_be_new && run.owner.runtime == lead.maker && !never_published(run, claim, lead)
    });
    let doubt = successor
        .map(|(_, run)| format!("its engine has not said whether {} publishes this port", run.owner));
    Finding { doubt, ..found(standing, Tie::Engine) }
}

fn without_history(scene: &Scene, claim: &Claim, lead: &Lead) -> Finding {
    let (mapping, address) = (&lead.mapping, lead.mapping.target.ip());
    let tenant = scene.tenants(address).next();
    let survived = scene.former_tenants(address).find(|(_, run)| run.populated);
    let named = lead.mark.and_then(|mark| match (scene.named_by(mark, mapping).first(), mark) {
        (Some((_, run)), _) => Some(Standing::Gone(run.owner.clone())),
        (None, RuleOwner::ContainerId(id)) => {
            Some(Standing::Gone(Owner::new(id.as_str().into(), lead.maker)))
        }
        (None, RuleOwner::Crio { .. }) => (scene.crio == Crio::Answers).then_some(Standing::Dead(None)),
        (None, RuleOwner::Text(_)) => None,
    });
    let is_known_dead = claim.is_leaked()
        || claim
            .finding
            .standing
            .run()
            .is_some_and(|key| scene.runs.get(key).is_some_and(|run| run.witnessed_death().is_some()));
    if tenant.is_none() && survived.is_none() && scene.is_inhabited(address) && !is_known_dead {
        return found(Standing::Unowned, Tie::Address);
    }

    let may_be_crio = lead.maker.or(tenant.and_then(|(_, run)| run.owner.runtime)) == Some(Runtime::CriO);
    if may_be_crio && scene.crio == Crio::Silent {
        let doubt =
            Some("CRI-O does not answer, and only it knows whether the pod is still there".to_owned());
        return match tenant {
            Some((key, _)) => found(Standing::Live(key), Tie::Address),
            None => Finding { doubt, ..found(Standing::Dead(None), Tie::Engine) },
        };
    }
    if let Some(standing) = named {
        return found(standing, Tie::Engine);
    }
    if !claim.is_leaked()
        && let Some((key, _)) = scene.tenants(address).find(|(_, run)| !never_published(run, claim, lead))
    {
        return found(Standing::Live(key), Tie::Address);
    }
    let could_have =
        |run: &Run| lead.maker.is_none() || run.owner.runtime.is_none_or(|own| Some(own) == lead.maker);
    let owner = scene
        .last_publisher(mapping.port(), |run| {
            could_have(run) && (run.publishes(mapping) || run.past_mappings.contains(mapping))
        })
        .or_else(|| {
            let just_died =
                |run: &Run| run.witnessed_death().is_some_and(|at| claim.first_seen <= at + JUST_DIED);
            let fits = |run: &Run| could_have(run) && run.listing.is_none() && run.born <= claim.first_seen;
            let recent = scene
                .former_tenants(address)
                .filter(|(_, run)| fits(run) && (run.populated || just_died(run)));
            recent.last().map(|(key, _)| key).filter(|_| !claim.finding.standing.is_dead())
        });
    left_behind(scene, claim, lead, Standing::Dead(owner))
}
