//! Several connections at once, and what is left when they are stopped.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use crate::server::{Gate, Reply, Request, Server};
use crate::{INDEX, User, WEIGHTS, model, sending_weights};

const MIB: usize = 1 << 20;

/// Bytes that differ from one range to the next.
fn large(length: usize, seed: u8) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|byte| byte ^ seed)).repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

/// A hub with `files`, in which `send` has the last word on each download of weights.
fn hub(mut files: Vec<(&'static str, Vec<u8>)>, send: impl Fn(&Request, Reply) -> Reply + Send + 'static) -> Server {
    files.push(("config.json", b"{}".to_vec()));
    Server::start(move |request| {
        let reply = Reply::from_files(&files, request);
        if request.is_get && request.file().ends_with(".safetensors") { send(request, reply) } else { reply }
    })
}

#[test]
fn the_ranges_of_one_file_arrive_together() {
    let (weights, gate) = (large(5 * MIB + 7, 0), Gate::opening_for(6));
    let held = Arc::clone(&gate);
    let server = hub(vec![(WEIGHTS, weights.clone())], move |_, reply| reply.behind(&held));
    assert!(fs::read(User::of(&server).fetch().unwrap().join(WEIGHTS)).unwrap() == weights);
    assert_eq!(gate.most_at_once(), 6);
    let requests = server.take_requests();
    assert!(requests.iter().filter(|it| it.is_get && it.file() == WEIGHTS).all(|it| it.last.is_some()));
}

#[test]
fn shards_share_sixteen_connections() {
    let names = ["a.safetensors", "b.safetensors", "c.safetensors", "d.safetensors", "e.safetensors"];
    let shards = Vec::from_iter(names.into_iter().zip(0..).map(|(name, seed)| (name, large(3 * MIB + 1, seed))));
    let index = format!(r#"{{"weight_map": {{{}}}}}"#, names.map(|name| format!("{name:?}: {name:?}")).join(","));
    let gate = Gate::opening_for(16);
    let held = Arc::clone(&gate);
    let server = hub([shards.clone(), vec![(INDEX, index.into())]].concat(), move |_, reply| reply.behind(&held));
    let user = User::of(&server);
    let snapshot = user.fetch().unwrap();
    assert!(shards.iter().all(|(name, bytes)| fs::read(snapshot.join(name)).unwrap() == *bytes));
    assert_eq!(gate.most_at_once(), 16);
}

#[test]
fn a_large_file_comes_whole_from_a_server_without_ranges() {
    let files = [("config.json", vec![]), (WEIGHTS, large(2 * MIB + 7, 0))];
    let expected = files[1].1.clone();
    let server = Server::start(move |request| Reply::from_files(&files, &request.without_range()));
    assert!(fs::read(User::of(&server).fetch().unwrap().join(WEIGHTS)).unwrap() == expected);
}

#[test]
fn a_kill_loses_nothing_that_has_arrived() {
    let files = vec![(WEIGHTS, large(3 * MIB, 0))];
    let cutting = hub(files.clone(), |request, reply| match request.offset {
        0 => reply.cut_after(100),
        _ => reply,
    });
    let sound = hub(files.clone(), |_, reply| reply);
    let (mut victim, heir) = (User::of(&cutting), User::of(&sound));
    heir.repo("main").fetch_config().unwrap();
    victim.repo("main").fetch_config().unwrap();

    // A kill leaves the files as they are in mid-download, so they are copied while the first range waits to reconnect.
    let watcher = victim.repo("main");
    let (from, to) = (victim.path("blobs"), heir.path("blobs"));
    victim.config.pause = Arc::new(move |_| {
        let has_arrived = |_| {
            thread::sleep(Duration::from_millis(10));
            watcher.missing_weights().unwrap().bytes() == MIB as u64 - 100
        };
        assert!((0..3000).any(has_arrived));
        for entry in fs::read_dir(&from).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    });
    victim.fetch().unwrap();

    assert!(fs::read(heir.fetch().unwrap().join(WEIGHTS)).unwrap() == files[0].1);
    assert_eq!(sound.take_offsets(WEIGHTS), [100]);
    assert_eq!(fs::read_dir(heir.path("blobs")).unwrap().count(), 2, "only the two whole blobs remain");
}

#[test]
fn two_downloads_that_no_lock_keeps_apart_both_succeed() {
    let mut cuts = [300].into_iter();
    let server = sending_weights(move |request| model(request).cut_after(cuts.next().unwrap_or(1000)));
    let mut first = User::of(&server);
    let (second, locks) = (Mutex::new(Some(first.repo("main"))), first.cache.path().join(".locks"));
    let (done, is_done) = mpsc::channel();
    first.config.pause = Arc::new(move |_| {
        // A new lock file excludes no one, like a lock that holds only on one node of a cluster.
        fs::remove_dir_all(&locks).unwrap();
        let second = second.lock().unwrap().take().unwrap();
        done.send(second.missing_weights().unwrap().run().unwrap()).unwrap();
    });
    first.check_fetches();
    assert_eq!(is_done.try_recv().unwrap(), first.snapshot());
}

#[test]
fn leftovers_that_no_download_will_resume_are_cleared() {
    let user = User::of(&Server::start(model));
    user.check_fetches();
    let leave = |path: PathBuf, days: u64| {
        File::create(&path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(days * 86_400)).unwrap();
        path
    };
    let leftovers = [
        leave(user.blob().with_extension("data.dsc.incomplete"), 0),
        leave(user.path("blobs/old.data.dsc.incomplete"), 8),
        leave(user.path("blobs/recent.data.dsc.incomplete"), 1),
        leave(user.path("blobs/foreign.incomplete"), 8),
    ];
    user.check_fetches();
    assert_eq!(leftovers.map(|path| path.exists()), [false, false, true, true]);
}
