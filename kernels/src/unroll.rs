//! Loops that must not stay loops.

/// A `for` loop of at most eight turns, written out. The optimiser gives up on long bodies, and a register tile that is
/// indexed in a loop then lives in memory.
macro_rules! unrolled {
    (for $index:ident in 0..($count:expr) $body:block) => {
        const { assert!($count <= 8) };
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7);
    };
    ($index:ident, $count:expr, $body:block, $($turn:literal)*) => {$(
        if const { $turn < $count } {
            let $index: usize = std::convert::identity($turn);
            $body
        }
    )*};
}

/// The array of what `$item` gives for each index. `array::from_fn` might leave the closure a function of its own, which
/// would lack the instruction set.
macro_rules! array_of {
    (2, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1) };
    (4, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1 2 3) };
    (8, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1 2 3 4 5 6 7) };
    ($index:ident, $item:expr, $($turn:literal)*) => {[$({
        let $index: usize = std::convert::identity($turn);
        $item
    }),*]};
}
