//! The names and the values of the Prometheus metrics.

use crate::server::{Server, TEXT, completion, ids};

#[test]
fn every_documented_metric_is_there_and_counts_a_reply() {
    let server = Server::start("llama");
    server.post(TEXT, &completion(&ids(0, 9), 4)).json();
    server.await_all_pages_free();
    for (name, value) in [
        ("prompt_tokens_total", 9.0),
        ("cached_tokens_total", 0.0),
        ("generated_tokens_total", 4.0),
        ("images_encoded_total", 0.0),
        ("preemptions_total", 0.0),
        ("cache_pages_reusable", 0.0),
        (r#"replies_total{outcome="finished"}"#, 1.0),
        (r#"replies_total{outcome="failed"}"#, 0.0),
        ("first_token_seconds_count", 1.0),
        (r#"reply_seconds_bucket{le="+Inf"}"#, 1.0),
    ] {
        assert_eq!(server.metric(name), value, "{name}");
    }
    for name in ["steps_total", "cache_pages", r#"http_responses_total{status="200"}"#, "reply_seconds_sum"] {
        assert!(server.metric(name) > 0.0, "{name}");
    }
    assert!(server.metric("draft_tokens_accepted_total") <= server.metric("draft_tokens_proposed_total"));
}
