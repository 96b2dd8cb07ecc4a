//! `portleak reclaim`

use std::time::Duration;

use anyhow::{Result, anyhow};

use super::args::{Format, Reclaim};
use super::ledger_client::{AgentUnheard, LedgerClient};
use super::screen::{self, Screen};
use super::{Exit, agent_socket, holders};
use crate::daemon::answers::mismatch;
use crate::daemon::reclaiming::{self, News, Reclaiming, plans};
use crate::ledger::LONGEST_WITHOUT_PROGRESS;
use crate::model::{
    Answer, ClaimReport, ClaimType, Detail, Outcome, Plan, PortRange, PortSet, Query, Reclaimed, Refusal,
    State, Subject, planned,
};
use crate::reclaim::plan::MAX_PLANS;
use crate::reclaim::veto::Veto;
use crate::report::show::reclaim as output;
use crate::serve::control::Request;
use crate::settings::Settings;
use crate::sources::clock;

/// So many ports that are no leak get a closer look at their holders.
const MAX_EXPLAINED: usize = 4;

pub fn run(settings: &Settings, args: Reclaim) -> Result<Exit> {
    let subject = match &args.owner {
        Some(name) => Subject::Container(name.clone()),
        None if args.all => Subject::AllLeaks,
        None => Subject::of_ports(args.ports.clone()),
    };
    let is_text = args.common.output == Format::Text;
    let report = match reclaim(settings, &args, &subject).map_err(anyhow::Error::downcast) {
        Err(Ok(unheard)) => refuse(settings, &subject, &unheard, is_text)?,
        Err(Err(error)) => return Err(error),
        Ok(report) => report,
    };
    if !is_text {
        screen::print_json(&report)?;
    }
    Ok(if matches!(report.outcome, Outcome::Planned | Outcome::Done) { Exit::Fine } else { Exit::Trouble })
}

fn refuse(
    settings: &Settings,
    subject: &Subject,
    unheard: &AgentUnheard,
    is_text: bool,
) -> Result<Reclaimed> {
    let refused = |ports: PortRange| Plan::refused(ports, unheard.refusal());
    let asked = subject.patterns().iter().flat_map(|pattern| pattern.ranges().take(1));
    let mut report = planned(settings.node_name.clone(), &Vec::from_iter(asked.map(refused)));
    report.refusal = Some(unheard.refusal());
    if is_text {
        let mut screen = Screen::for_stdout();
        output::show_refusal(&mut screen, &subject.to_string(), &unheard.refusal());
        screen.flush()?;
    }
    Ok(report)
}

fn reclaim(settings: &Settings, args: &Reclaim, subject: &Subject) -> Result<Reclaimed> {
    let mut client = LedgerClient::new(settings).for_acting();
    if args.wait {
        wait_out_the_grace(settings, &mut client, subject)?;
    }
    let ask = &mut |query: &Query| client.ask(query);
    let query = |begun| Query::Plan { subject: subject.clone(), begun, automatic: None };
    let (node, mut plans) = plans(ask, &query(Vec::new()))?;
    let may_be_nothing = args.all || args.if_leaked;
    plans.retain(|plan| !may_be_nothing || plan.leaked || plan.refusal.is_none());
    for plan in plans.iter_mut().filter(|plan| !plan.leaked && !plan.broken).take(MAX_EXPLAINED) {
        plan.refusal = holders::refusal(ask, plan.port).or(plan.refusal.take());
    }
    let any_is_open = plans.iter().any(|plan| plan.refusal.is_none());
    // With --yes it goes on to the rest.
    plans.truncate(MAX_PLANS);
    let will_act = args.yes && settings.may_reclaim;
    let veto = Veto::by_hand(&settings.engines, will_act);
    // What is to be carried out meets the veto before each of its steps.
    let signs = if will_act { Vec::new() } else { reclaiming::vet(&veto, &mut plans) };
    if args.yes && !settings.may_reclaim {
        plans.iter_mut().filter(|plan| plan.refusal.is_none()).for_each(switch_off);
    }
    let mut report = planned(node, &plans);
    report.ports.iter_mut().zip(signs).for_each(|(port, sign)| port.sign = sign);
    if may_be_nothing && plans.is_empty() {
        report.outcome = if args.yes { Outcome::Done } else { Outcome::Planned };
        let Answer::Scan(scan) = ask(&Query::Scan)? else { return Err(mismatch()) };
        if scan.blind {
            screen::remark("portleak cannot see everything, so it may have missed a leak; see portleak scan");
        }
    }
    let (mut screen, is_text) = (Screen::for_stdout(), args.common.output == Format::Text);
    if is_text {
        output::show_plans(&mut screen, &report, subject, args.yes);
        screen.flush()?;
    }
    if will_act && any_is_open {
        let begun = plans.iter().filter(|plan| plan.refusal.is_none()).map(|plan| plan.ports).collect();
        let mut tell = |deed, news: News| {
            let request = if let News::Vetoed(sign) = news {
                Request::Vetoed(deed, sign)
            } else {
                Request::Reclaimed(deed)
            };
            let _ = agent_socket::send(&settings.state_dir, &request, None);
            if let (News::Done(done), true) = (news, is_text) {
                output::show_done(&mut screen, done);
                let _ = screen.flush();
            }
        };
        let mut work = Reclaiming::new(report);
        let ended =
            reclaiming::carry_out(ask, &query(begun), &veto, &mut work, &settings.state_dir, &mut tell);
        report = work.report;
        // Some steps may have been taken, so this is no refusal.
        ended.map_err(|error| anyhow!("{error:#}"))?;
        if args.start {
            reclaiming::start_kept_down(&mut report, &settings.state_dir, &mut tell);
        }
        if is_text {
            output::show_result(&mut screen, &report);
            screen.flush()?;
        }
    }
    Ok(report)
}

/// Only for what is being released at first, since a busy node always has something new. A flow that nobody
/// sends on stays so until it expires, and is not waited for.
fn wait_out_the_grace(settings: &Settings, client: &mut LedgerClient, subject: &Subject) -> Result<()> {
    let limit =
        clock::now() + settings.policy.grace + settings.policy.forward_grace + LONGEST_WITHOUT_PROGRESS;
    let mut awaited: Option<PortSet> = None;
    while clock::now() < limit {
        let query = Query::Ports { patterns: subject.patterns().to_vec(), detail: Detail::Brief };
        let Answer::Ports(now) = client.ask(&query)? else { return Err(mismatch()) };
        let is_awaited = |claim: &&ClaimReport| {
            (claim.state == State::Releasing && claim.r#type != ClaimType::Conntrack)
                && subject.is_about(claim.ports(), claim.owner.as_ref())
                && awaited.as_ref().is_none_or(|awaited| awaited.covers(claim.ports()))
        };
        let releasing: PortSet = now.ports.iter().filter(is_awaited).map(ClaimReport::ports).collect();
        if releasing.is_empty() {
            break;
        } else if awaited.is_none() {
            screen::remark(&format!("Waiting for the grace of {releasing} to end."));
        }
        awaited = Some(releasing);
        std::thread::sleep(Duration::from_millis(500));
    }
    Ok(())
}

fn switch_off(plan: &mut Plan) {
    plan.refusal = Some(Refusal {
        reason: "reclaim is disabled here, by the chart's reclaim.enabled or the setting reclaim".to_owned(),
        instead: "Enable it, or run this on the node".to_owned(),
        commands: plan.steps.drain(..).flat_map(|step| step.commands).collect(),
        would_stop: None,
    });
}
