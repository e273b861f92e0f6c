//! Each failure has a message of its own.

use std::fs;

use crate::server::{Reply, Server};
use crate::{INDEX, User, WEIGHTS, model};

#[test]
fn the_hubs_refusals_are_told_apart() {
    let coded = |status, code| (status, "x-error-code", code);
    for ((status, name, value), expected) in [
        (coded(404, "RepoNotFound"), "no repository owner/name, or it is private"),
        (coded(401, ""), "no repository owner/name, or it is private"),
        (coded(404, "RevisionNotFound"), "owner/name has no revision `main`"),
        (coded(404, "EntryNotFound"), "owner/name has no config.json"),
        (coded(404, ""), "has no model owner/name at revision `main`"),
        (coded(401, "GatedRepo"), "owner/name is gated"),
        (coded(403, ""), "refuses access to owner/name"),
        (coded(500, ""), "the server answers 500"),
        (coded(200, ""), "it has no valid X-Repo-Commit"),
        (coded(302, ""), "a redirect leads nowhere"),
        ((302, "location", "/again"), "the redirects do not end"),
        ((401, "x-error-message", "Invalid credentials in Authorization header"), "does not accept the access token"),
    ] {
        let user = User::of(&Server::start(move |_| Reply::status(status).with(name, value)));
        user.check_refused(expected);
        assert_eq!(fs::read_dir(user.cache.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_repository_must_hold_all_of_its_safetensors() {
    for (file, contents, expected) in [
        ("pytorch_model.bin", "", "owner/name has neither model.safetensors nor"),
        (INDEX, r#"{"weight_map": {"a": "lost"}}"#, "owner/name has no lost"),
        (INDEX, r#"{"weight_map": {"a": "../config.json"}}"#, "not a file inside its folder"),
    ] {
        let files = [("config.json", b"{}".to_vec()), (file, contents.into())];
        User::of(&Server::start(move |request| Reply::from_files(&files, request))).check_refused(expected);
    }
}

#[test]
fn names_that_would_leave_the_cache_are_refused() {
    for (name, expected) in [("etag", "no valid ETag"), ("x-repo-commit", "no valid X-Repo-Commit")] {
        User::of(&Server::start(move |request| model(request).with(name, "../x"))).check_refused(expected);
    }
    let error = User::of(&Server::start(model)).repo("../x").fetch_config().unwrap_err();
    assert_eq!(error.to_string(), "`../x` is not a valid revision");
}

#[test]
fn a_mirror_that_lacks_the_commit_does_not_spoil_the_cache() {
    let terse = Server::start(|request| model(request).without("x-error-code"));
    let mut user = User::of(&terse);
    user.repo("main").fetch_config().unwrap();
    fs::remove_dir_all(user.path(".no_exist")).unwrap();

    user.config.endpoint = Server::start(|_| Reply::status(404)).url;
    user.check_refused("has no model owner/name at revision");
    assert!(!user.path(".no_exist").exists());

    user.config.endpoint = terse.url;
    user.check_fetches();
}

#[test]
fn a_download_too_large_for_the_disk_is_not_started() {
    let server = Server::start(|request| match request.file() {
        WEIGHTS => model(request).with("x-linked-size", u64::MAX),
        _ => model(request),
    });
    User::of(&server).check_refused("the download needs 18.45 EB");
    assert!(server.take_offsets(WEIGHTS).is_empty());
}

#[test]
fn an_unusable_cache_is_named() {
    let user = User::of(&Server::start(model));
    fs::write(user.cache.path().join("models--owner--name"), b"").unwrap();
    user.check_refused(&format!("cannot use {}", user.path("blobs").display()));
}
