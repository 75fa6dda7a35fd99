use super::*;

fn question(rules: &Json) -> Json {
    let context = json!({
        "settings": json!({"rules": rules}).to_string(),
        "extra": r#"{"facts": {"incident": "on", "budget": "12"}}"#,
        "labels": [{"key": "tier", "value": "gold"}],
        // Saturday, 23:30 UTC.
        "now_ms": (2 * 86_400 + 23 * 3600 + 1800) * 1000,
        "utc_offset_seconds": 3600,
    });
    let tasks = json!([{"slot": 1, "ratio": 0.5}]);
    json!({
        "hook": "pace", "context": context, "parallelism": 2, "remaining": 5,
        "rolling_back": false, "status": null, "tasks": tasks,
    })
}

fn holds(condition: &str) -> Result<bool, String> {
    decide(&question(&json!([{"if": condition, "action": "pause"}])))
        .map(|it| it["action"] == "pause")
}

fn mistake(rule: Json) -> Option<String> {
    let (actions, fields) = (["advance", "hold"], ["slots", "seconds"]);
    let example = json!({"question": question(&json!([])), "actions": actions, "fields": fields});
    check::check(&json!({"rules": [rule]}).to_string(), &example.to_string()).err()
}

#[test]
fn expressions_read_the_question_its_facts_and_the_local_time() {
    for condition in [
        "remaining - parallelism == 3 && status == null",
        "facts.incident == 'on' && int(facts['budget']) > 10 && labels.tier.startsWith('go')",
        "facts.other == '' && labels['a.b'] != 'x' && !has(facts.other) && !('other' in facts)",
        "time.day == 'sun' && time.hour == 0 && time.minute == 30",
        "tasks.exists(task, task.ratio < 1 && facts.other == '') && size(approvals) == 0",
    ] {
        assert_eq!(holds(condition), Ok(true), "{condition}");
        assert_eq!(mistake(json!({"if": condition, "action": "hold"})), None);
    }
    assert_eq!(holds("status == 78"), Ok(false));
    assert!(holds("status.code == 78").unwrap_err().starts_with("rule 1, `status.code == 78`: "));
}

#[test]
fn the_first_rule_that_holds_answers_with_computed_and_default_fields() {
    let answer = |rules| decide(&question(&rules)).unwrap();
    let never = json!({"if": false, "action": "pause"});
    assert_eq!(answer(json!([never]))["action"], "abstain");
    assert_eq!(answer(json!([never, {"action": "advance"}, {"action": "pause"}]))["slots"], 2);
    assert_eq!(answer(json!([{"action": "advance", "slots": "remaining - 1"}]))["slots"], 4);
    assert_eq!(answer(json!([{"action": "hold"}]))["seconds"], 60);
    let reason = "{{remaining}} left, {{ labels.tier }}";
    assert_eq!(answer(json!([{"action": "hold", "reason": reason}]))["reason"], "5 left, gold");
}

#[test]
fn only_a_rule_that_names_rollbacks_holds_one() {
    for (condition, action) in [("true", "abstain"), ("rolling_back", "hold")] {
        let mut question = question(&json!([{"if": condition, "action": "hold"}]));
        question["rolling_back"] = true.into();
        assert_eq!(decide(&question).unwrap()["action"], action);
    }
}

#[test]
fn mistakes_are_named_when_the_rule_is_given() {
    for (condition, expected) in [
        ("remaining >", "`if: remaining >`: column 12"),
        ("remainder > 1", "unknown field `remainder`; there are hook, context"),
        ("false && context.lables == []", "unknown field `lables`"),
        ("tasks.all(it, it.slots > 0)", "unknown field `slots`; there are slot, ratio"),
        ("facts.incident == true", "compares text with true or false"),
        ("time.day in ['sat', 'sunday']", "`sunday` is not one of mon, tue"),
        ("'friday' == time.day", "`friday` is not one of"),
        ("parallelism / remaining > 0.5", "drops the fraction"),
        ("approvals < 2", "use `size()`"),
        ("facts.incident", "it gives text"),
        ("!facts.incident", "uses text as true or false"),
        ("facts.incident.beginsWith('o')", "unknown function `beginsWith`"),
    ] {
        let mistake = mistake(json!({"if": condition, "action": "hold"})).expect(condition);
        assert!(mistake.starts_with("rule 1: ") && mistake.contains(expected), "{mistake}");
    }
    for (rule, expected) in [
        (json!({"action": "deny"}), "pace has no action `deny`"),
        (json!({"when": "true", "action": "hold"}), "unknown key `when`"),
        (json!({"action": "hold", "seconds": 0}), "`seconds` cannot be 0"),
        (json!({"action": "hold", "seconds": "5m"}), "`seconds: 5m`"),
        (json!({"if": "true"}), "`rules[0]`: missing field `action`"),
    ] {
        let mistake = mistake(rule).expect(expected);
        assert!(mistake.contains(expected), "{mistake}");
    }
}
