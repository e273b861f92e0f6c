use super::machines::Machine;
use super::*;

/// Nodes, cores, CPUs and default threads.
fn counts(machine: &Machine) -> [usize; 4] {
    let topology = machine.topology();
    [topology.nodes(), topology.cores(), topology.cpus(), topology.default_threads()]
}

/// Each node's number, and how many threads it has.
fn nodes(placement: &Placement) -> Vec<(Option<usize>, usize)> {
    placement.nodes.iter().map(|node| (node.memory.map(|memory| memory.id), node.threads.len())).collect()
}

fn cpus(placement: &Placement, thread: usize) -> Option<Mask> {
    placement.pins[thread].map(|pin| pin.cpus)
}

#[test]
fn two_sockets_get_a_thread_for_each_core_pinned_to_its_socket() {
    let xeon = Machine::xeon();
    assert_eq!(counts(&xeon), [2, 64, 128, 64]);
    let placement = xeon.placement(64);
    assert_eq!(nodes(&placement), [(Some(0), 32), (Some(1), 32)]);
    assert_eq!(placement.nodes[1].memory, Some(Node { id: 1, bytes: Some(1 << 30) }));
    assert_eq!(placement.nodes[1].clusters, [32..40, 40..48, 48..56, 56..64]);
    assert_eq!([31, 32].map(|thread| cpus(&placement, thread)), ["0-31,64-95", "32-63,96-127"].map(Mask::parse));
    // Only a team that leaves cores idle has anything to gain by making way on SMT siblings.
    let limits = [64, 32].map(|threads| xeon.placement(threads).pins[0].unwrap().max_runnable);
    assert_eq!(limits, [None, Some(38)]);
}

#[test]
fn chiplets_get_a_cluster_each_and_what_does_not_divide_is_pinned_less() {
    let epyc = Machine::epyc();
    assert_eq!(counts(&epyc), [4, 96, 192, 96]);
    let placement = epyc.placement(72);
    assert_eq!(placement.nodes[1].clusters, [18..24, 24..30, 30..36]);
    assert_eq!(cpus(&placement, 24), Mask::parse("32-39,128-135"));
    let placement = epyc.placement(18);
    let widths = [0, 1, 2, 3, 4].map(|thread| cpus(&placement, thread).map(|cpus| cpus.len()));
    assert_eq!(widths, [Some(16), Some(48), Some(16), Some(16), None]);
}

#[test]
fn no_cache_or_node_gets_more_than_its_share_of_pins() {
    let uneven = Machine::epyc();
    uneven.allow("0-10,20-29,72,96-100", "0-3");
    for topology in [Machine::xeon(), Machine::epyc(), uneven].map(|machine| machine.topology()) {
        for threads in 1..=topology.cpus() + 1 {
            let placement = Placement::new(&topology, threads, Sharing::ALONE);
            assert!(placement.nodes.iter().flat_map(|node| node.clusters.clone()).flatten().eq(0..threads));
            assert!(placement.nodes.iter().flat_map(|node| node.threads.clone()).eq(0..threads));
            let caches = topology.cores.chunk_by(|one, other| (one.node, one.cache) == (other.node, other.cache));
            for part in caches.chain(by_node(&topology.cores)) {
                let cpus = cpus_of(part);
                let pinned = placement.pins.iter().flatten().filter(|pin| pin.cpus & cpus == pin.cpus).count();
                assert!(pinned * topology.cores() <= threads * part.len(), "{threads} threads on {cpus:?}");
            }
        }
    }
}

#[test]
fn one_cache_a_small_team_and_too_many_threads_are_left_to_the_scheduler() {
    assert_eq!(Machine::new(1, 16, 16, 2).placement(16), Placement::unpinned(16));
    assert_eq!(Machine::new(1, 4, 1, 1).placement(4), Placement::unpinned(4));
    let small = Machine::new(2, 4, 4, 1);
    assert_eq!([3, 9].map(|threads| small.placement(threads)), [3, 9].map(Placement::unpinned));
}

#[test]
fn siblings_and_efficiency_cores_count_only_where_there_is_little_else() {
    let desktop = Machine::hybrid(8, 16);
    assert_eq!((counts(&desktop), desktop.topology().efficiency_cores()), ([1, 24, 32, 8], 16));
    assert_eq!(desktop.placement(8), Placement::unpinned(8));
    assert_eq!(counts(desktop.allow("16-23", "0")), [1, 8, 8, 8]);
    assert_eq!(counts(&Machine::hybrid(2, 8)), [1, 10, 12, 10]);
    assert_eq!(counts(&Machine::new(1, 2, 2, 2)), [1, 2, 4, 4]);

    let arm = Machine::new(1, 8, 8, 1);
    for (cpu, capacity) in [400, 400, 400, 720, 720, 1024, 1024, 1024].into_iter().enumerate() {
        arm.cpu(cpu, "cpu_capacity", capacity);
    }
    assert_eq!(counts(&arm), [1, 8, 8, 5]);
}

#[test]
fn masks_and_quotas_are_respected() {
    let machine = Machine::new(2, 8, 8, 2);
    assert_eq!(counts(machine.allow("8-13,24-25,500-511", "0-1")), [1, 6, 8, 6]);
    let placement = machine.placement(6);
    assert_eq!((nodes(&placement), &placement.pins[..]), (vec![(Some(1), 6)], &[None; 6][..]));

    let placement = machine.allow("0-5,8-9", "0-1").placement(8);
    assert_eq!((nodes(&placement), cpus(&placement, 7)), (vec![(Some(0), 6), (Some(1), 2)], Mask::parse("8-9")));

    let machine = machine.with_quota(5);
    assert_eq!((counts(&machine), machine.placement(6)), ([2, 8, 8, 5], Placement::unpinned(6)));
}

#[test]
fn a_node_without_memory_joins_the_nearest_and_one_without_cpus_is_left_out() {
    let machine = Machine::new(4, 4, 4, 1);
    machine.node("online", "0-3,7").node("has_memory", "0,2,7").node("node7/cpulist", "").allow("0-15", "0,2,7");
    machine.node("node1/distance", "12 10 32 32 40").node("node3/distance", "32 32 12 10 40");
    assert_eq!(nodes(&machine.placement(16)), [(Some(0), 8), (Some(2), 8)]);
    // A cpuset may forbid a node's memory, and allow its CPUs.
    machine.node("node0/distance", "10 12 32 32 40").allow("0-15", "2");
    assert_eq!(nodes(&machine.placement(16)), [(Some(2), 16)]);
}

#[test]
fn ranks_get_nodes_of_their_own_if_those_divide_evenly() {
    let topology = Machine::epyc().topology();
    let of_rank = |index, ranks| Placement::new(&topology, 96 / ranks, Sharing { index, ranks });
    assert_eq!(nodes(&of_rank(1, 2)), [(Some(2), 24), (Some(3), 24)]);
    assert_eq!(nodes(&of_rank(3, 4)), [(Some(3), 24)]);
    assert_eq!([2, 3, 4].map(|index| nodes(&of_rank(index, 8))), [1, 1, 2].map(|node| [(Some(node), 12)]));
    assert_eq!(nodes(&of_rank(1, 3)), [0, 1, 2, 3].map(|node| (Some(node), 8)));
    assert_eq!(Placement::new(&topology, 96, Sharing { index: 0, ranks: 4 }), Placement::unpinned(96));
}

#[test]
fn missing_and_odd_files_make_a_uniform_machine() {
    let bare = Machine::without_files(6);
    assert_eq!((counts(&bare), bare.placement(6)), ([1, 6, 6, 6], Placement::unpinned(6)));
    assert_eq!(counts(bare.allow("", "")), [1, 6, 6, 6]);

    let odd = Machine::new(2, 4, 8, 1);
    for (cpu, siblings) in ["many", "", "5", "0-7"].into_iter().enumerate() {
        odd.cpu(cpu, "topology/thread_siblings_list", siblings);
    }
    odd.node("node0/meminfo", "Node 0 MemTotal: 18446744073709551615 kB");
    assert_eq!(counts(&odd), [2, 8, 8, 8]);
    assert_eq!(odd.placement(8).nodes[0].memory, Some(Node { id: 0, bytes: None }));
    assert_eq!(odd.node("node1/cpulist", "4-6").placement(8), Placement::unpinned(8));
}

#[test]
fn huge_pages_count_unless_they_are_turned_off() {
    let machine = Machine::without_files(1);
    let with = |modes| machine.write("sys/kernel/mm/transparent_hugepage/enabled", modes).topology().huge_page_bytes();
    assert_eq!(with("always [madvise] never"), None);
    machine.write("sys/kernel/mm/transparent_hugepage/hpage_pmd_size", 2 << 20);
    assert_eq!([with("always [madvise] never"), with("always madvise [never]")], [Some(2 << 20), None]);
}
