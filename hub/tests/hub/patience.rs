//! Outages, rate limits, and links and tokens that have expired.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::server::{Reply, Server};
use crate::{User, WEIGHTS, model, sending_weights};

/// The pauses that a user would have made.
type Pauses = Arc<Mutex<Vec<Duration>>>;

fn user_noting(pauses: &Pauses, server: &Server) -> User {
    let (mut user, pauses) = (User::of(server), Arc::clone(pauses));
    user.config.pause = Arc::new(move |pause| pauses.lock().unwrap().push(pause));
    user
}

fn seconds(pauses: &Pauses) -> u64 {
    pauses.lock().unwrap().iter().sum::<Duration>().as_secs()
}

#[test]
fn an_outage_of_a_minute_is_outlasted() {
    for failure in [|| Reply::status(503), Reply::hang_up] {
        let pauses = Pauses::default();
        let clock = Arc::clone(&pauses);
        let server = sending_weights(move |request| if seconds(&clock) < 75 { failure() } else { model(request) });
        user_noting(&pauses, &server).check_fetches();
        assert!((75..85).contains(&seconds(&pauses)));
    }
}

#[test]
fn a_hub_that_has_never_answered_is_soon_given_up() {
    let pauses = Pauses::default();
    user_noting(&pauses, &Server::start(|_| Reply::hang_up())).check_refused("cannot fetch");
    assert_eq!(seconds(&pauses), 3);
}

#[test]
fn the_server_sets_the_wait() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(600));
    for (status, name, value, expected) in [
        (429, "retry-after", "6".to_owned(), 6..=6),
        (503, "retry-after", date, 400..=600),
        (429, "ratelimit", r#""resolvers";r=0;t=55"#.to_owned(), 55..=55),
        (503, "ratelimit", r#""resolvers";r=9;t=55"#.to_owned(), 0..=0),
        (429, "retry-after", "soon".to_owned(), 0..=0),
    ] {
        let mut refusal = Some(Reply::status(status).with(name, &value));
        let server = sending_weights(move |request| refusal.take().unwrap_or_else(|| model(request)));
        let pauses = Pauses::default();
        user_noting(&pauses, &server).check_fetches();
        assert!(expected.contains(&pauses.lock().unwrap()[0].as_secs()), "{name}: {value}");
    }
}

#[test]
fn a_very_long_wait_is_left_to_the_user() {
    let pauses = Pauses::default();
    let server = Server::start(|_| Reply::status(429).with("retry-after", u64::MAX));
    user_noting(&pauses, &server).check_refused("answers 429 and asks for a wait of 18446744073709551615 s");
    assert_eq!(seconds(&pauses), 0);
}

#[test]
fn a_link_that_the_storage_refuses_is_signed_again() {
    for valid in [1, 99] {
        let storage = Server::start(move |request| match request.path.starts_with(&format!("/{valid}/")) {
            true => model(request),
            false => Reply::status(403),
        });
        let mut links = (0..).map(move |signature| format!("{}/{signature}/{WEIGHTS}", storage.url));
        let user = User::of(&sending_weights(move |_| Reply::status(302).with("location", links.next().unwrap())));
        if valid == 1 { user.check_fetches() } else { user.check_refused("refuses the link that the hub gave") }
    }
}

#[test]
fn an_expired_token_matters_only_for_a_private_model() {
    for is_public in [true, false] {
        let mut user = User::of(&Server::start(move |request| match request.authorization {
            None if is_public => model(request),
            _ => Reply::status(401),
        }));
        user.config.token = Some("expired".to_owned());
        if is_public { user.check_fetches() } else { user.check_refused("does not accept the access token") }
    }
}
