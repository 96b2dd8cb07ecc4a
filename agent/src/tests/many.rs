//! Very many leaks. With time that grew as their square, these would not end.

use super::node::*;
use crate::model::Subject;

#[test]
fn twenty_thousand_stale_rules_are_announced_listed_and_planned() {
    const RULES: usize = 20_000;
    let mut node = Node::new();
    node.stale_rules(RULES);
    node.look();
    node.now.0 += 1000 * FORWARD_GRACE;
    node.look();
    assert_eq!((node.announced().0, node.scan().leaks.len()), (RULES, RULES));
    assert_eq!(node.plans(Subject::AllLeaks).iter().filter(|plan| plan.steps.len() == 1).count(), RULES);
}
