//! The bodies that chat and paging services want. In each, a name is text and never markup or a mention.

use serde_json::{Value, json};

use super::messages::{Message, News};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// portleak's own.
    Json,
    Slack,
    Teams,
    Discord,
    PagerDuty,
}

impl Format {
    pub const NAMED: [(&str, Self); 5] = [
        ("json", Self::Json),
        ("slack", Self::Slack),
        ("teams", Self::Teams),
        ("discord", Self::Discord),
        ("pagerduty", Self::PagerDuty),
    ];

    /// PagerDuty's lacks the routing key, which is a secret and is added as the call is made.
    pub fn body(self, message: &Message) -> Option<Value> {
        // PagerDuty's summary has the lowest limit, at 1,024 characters.
        let text = &message.text[..message.text.floor_char_boundary(1024)];
        Some(match (self, message.news) {
            (Self::Json, _) | (Self::PagerDuty, News::Remark) => return None,
            (Self::Slack, _) => {
                // The message has no angle brackets, so this is all that is left to escape.
                let text = text.replace('&', "&amp;");
                let block = json!({"type": "plain_text", "text": text[..text.floor_char_boundary(3000)], "emoji": false});
                json!({"text": text, "mrkdwn": false, "unfurl_links": false, "blocks": [{"type": "section", "text": block}]})
            }
            // A TextRun has no Markdown, which a TextBlock would obey.
            (Self::Teams, _) => {
                let body = json!([{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}]);
                let card = json!({"type": "AdaptiveCard", "version": "1.2", "body": body});
                json!({"type": "message", "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}]})
            }
            (Self::Discord, _) => {
                json!({"content": format!("```\n{}\n```", text.replace('`', "'")), "allowed_mentions": {"parse": []}})
            }
            (Self::PagerDuty, News::Over) => {
                json!({"event_action": "resolve", "dedup_key": message.incident})
            }
            (Self::PagerDuty, News::Begun) => {
                let severity = if message.is_harmful { "critical" } else { "warning" };
                let payload = json!({"summary": text, "source": message.node, "severity": severity, "component": "portleak"});
                json!({"event_action": "trigger", "dedup_key": message.incident, "payload": payload})
            }
        })
    }
}
