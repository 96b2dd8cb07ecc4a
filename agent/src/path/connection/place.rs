//! Where a packet is, and how it can leave there early.

use super::branch::Branch;
use super::ending::{Obstacle, Unsettled};
use crate::model::ruleset::{Hook, Rejection, Scope, Side, Stage, Table};
use crate::model::stack::{Link, StackId};

/// Where a packet is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub stack: StackId,
    pub stage: Stage,
    pub came_in: Option<&'a Link>,
    pub goes_out: Option<&'a Link>,
    /// It is a frame that crosses a bridge.
    pub is_bridged: bool,
    /// The hook is the bridge's own, and not IP's.
    pub is_of_bridge: bool,
}

impl<'a> Place<'a> {
    pub fn new(stack: StackId, stage: Stage, came_in: Option<&'a Link>, goes_out: Option<&'a Link>) -> Self {
        Self { stack, stage, came_in, goes_out, is_bridged: false, is_of_bridge: false }
    }

    pub fn link(&self, side: Side) -> Option<&'a Link> {
        if side == Side::In { self.came_in } else { self.goes_out }
    }

    /// Whether a chain is on this hook, and can do anything.
    pub fn has(&self, table: &Table, hook: &Hook) -> bool {
        let link = if self.stage == Stage::Ingress { self.came_in } else { self.goes_out };
        hook.stage == self.stage
            && (table.id.scope == Scope::Bridge) == self.is_of_bridge
            && (!self.is_of_link() || link.is_some_and(|link| hook.links.contains(&link.name)))
            && (hook.drops || !table.entries(&hook.chain).is_empty())
    }

    pub fn is_of_link(&self) -> bool {
        matches!(self.stage, Stage::Ingress | Stage::Egress)
    }
}

/// How a packet leaves a hook other than by passing it.
#[derive(Clone, PartialEq)]
pub enum Exit<'a> {
    Stopped(Obstacle<'a>, Option<Rejection>),
    Unsettled(Unsettled<'a>),
    /// IPVS sends it on by itself.
    Taken,
    /// IPVS hands it to another machine as it is.
    HandedOn,
}

#[derive(Default)]
pub struct Exits<'a>(pub Vec<(Branch<'a>, Exit<'a>)>);

impl<'a> Exits<'a> {
    pub fn add(&mut self, branch: Branch<'a>, exit: Exit<'a>) {
        match self.0.iter_mut().find(|(other, its)| *its == exit && other.state == branch.state) {
            Some((other, _)) => other.absorb(&branch),
            None => self.0.push((branch, exit)),
        }
    }
}
