//! Redirects, dropped connections and wrong bytes.

use std::fs;

use crate::server::{COMMIT, Reply, Request, Server, sha256};
use crate::{User, WEIGHTS, model, sending_weights, weights};

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let storage = Server::start(|request| model(request).with("etag", "not-the-hubs").cut_after(600));
    let stored = format!("{}/{WEIGHTS}", storage.url);
    let hub = Server::start(move |request| match request.file() {
        WEIGHTS => Reply::status(302)
            .with("location", &stored)
            .with("x-linked-etag", format!("\"{}\"", sha256(&weights())))
            .with("x-linked-size", 1000),
        file if request.path.starts_with("/owner") => {
            Reply::status(307).with("location", format!("/renamed/a/{file}")).with("x-repo-commit", COMMIT)
        }
        file if request.path.starts_with("/renamed") => Reply::status(307).with("location", format!("../../{file}")),
        _ => model(request).without("x-repo-commit"),
    });
    let mut user = User::of(&hub);
    user.config.token = Some("secret".to_owned());
    user.check_fetches();

    assert!(user.blob().is_file());
    assert!(hub.take_requests().iter().all(|request| request.authorization.as_deref() == Some("Bearer secret")));
    let at_storage: Vec<_> = storage.take_requests().into_iter().map(|it| (it.offset, it.authorization)).collect();
    assert_eq!(at_storage, [(0, None), (600, None)]);
}

#[test]
fn a_connection_may_drop_any_number_of_times_while_it_makes_progress() {
    let with_length = sending_weights(|request| model(request).cut_after(100));
    let without_length = sending_weights(|request| model(request).without("content-length").cut_after(100));
    for server in [with_length, without_length] {
        User::of(&server).check_fetches();
        assert_eq!(server.take_offsets(WEIGHTS), Vec::from_iter((0..1000).step_by(100)));
    }
}

#[test]
fn a_later_run_resumes_a_failed_download() {
    let failing = sending_weights(|request| model(request).cut_after(300 - request.offset));
    let mut user = User::of(&failing);
    user.check_refused("cannot fetch");
    assert!(!user.blob().exists());

    let sound = Server::start(model);
    user.config.endpoint = sound.url.clone();
    assert_eq!(user.repo("main").missing_weights().unwrap().bytes(), 700);
    user.check_fetches();
    assert_eq!(sound.take_offsets(WEIGHTS), [300]);
}

#[test]
fn leftovers_are_kept_only_if_they_are_right() {
    let server = Server::start(model);
    for (leftover, offsets) in [(weights(), vec![]), (vec![9; 400], vec![400, 0]), (vec![9; 2000], vec![0])] {
        let user = User::of(&server);
        user.repo("main").fetch_config().unwrap();
        fs::write(user.blob().with_extension("incomplete"), leftover).unwrap();
        user.check_fetches();
        assert_eq!(server.take_offsets(WEIGHTS), offsets);
    }
}

#[test]
fn a_server_that_mishandles_ranges_is_read_from_the_start() {
    let mishandlings: [fn(&Request) -> Reply; 3] = [
        |request| model(&request.without_range()),
        |request| model(&Request { offset: 7, ..request.clone() }),
        |_| Reply::status(416),
    ];
    for mishandle in mishandlings {
        let mut cuts = [300].into_iter();
        let server = sending_weights(move |request| match request.offset {
            0 => model(request).cut_after(cuts.next().unwrap_or(1000)),
            _ => mishandle(request),
        });
        User::of(&server).check_fetches();
        assert_eq!(server.take_offsets(WEIGHTS)[..2], [0, 300]);
    }
}

#[test]
fn starting_over_again_and_again_is_not_progress() {
    let server = sending_weights(|request| model(&request.without_range()).cut_after(300));
    User::of(&server).check_refused("cannot fetch");
    // The first request is followed by one for the rest, and then by 17 for the whole.
    assert_eq!(server.take_offsets(WEIGHTS).len(), 19);
}

#[test]
fn a_busy_server_is_asked_again() {
    let mut statuses = [503, 429].into_iter();
    let server = Server::start(move |request| statuses.next().map_or_else(|| model(request), Reply::status));
    User::of(&server).check_fetches();
}

#[test]
fn a_small_file_is_checked_against_its_git_object_id() {
    for (sent, is_sound) in [("hello\n", true), ("hallo\n", false)] {
        let files = [("config.json", sent.into())];
        let id = "ce013625030ba8dba906f756967f9e9ca394464a";
        let user = User::of(&Server::start(move |request| Reply::from_files(&files, request).with("etag", id)));
        if is_sound {
            assert_eq!(
                fs::read_to_string(user.repo("main").fetch_config().unwrap().join("config.json")).unwrap(),
                sent
            );
        } else {
            user.check_refused("config.json arrived damaged");
        }
    }
}

#[test]
fn wrong_bytes_never_become_a_blob() {
    for (length, is_announced, expected) in [
        (1000, true, "arrived damaged"),
        (900, true, "it has 900 bytes, not 1000"),
        (1100, false, "it has more than the 1000 bytes announced"),
    ] {
        let user = User::of(&sending_weights(move |request| {
            let reply = Reply::from_files(&[(WEIGHTS, vec![9; length])], request);
            if is_announced { reply } else { reply.without("content-length") }
        }));
        user.check_refused(expected);
        assert_eq!(user.repo("main").missing_weights().unwrap().bytes(), 1000);
    }
}
