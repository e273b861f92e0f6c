//! Macros that unroll loops by hand, where the optimiser cannot be relied on to do it.

/// A `for` loop of at most eight iterations, unrolled. The optimiser does not unroll long bodies, and a register tile
/// that is indexed in a loop then lives in memory.
macro_rules! unrolled {
    (for $index:ident in 0..($count:expr) $body:block) => {
        const { assert!($count <= 8) };
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7);
    };
    ($index:ident, $count:expr, $body:block, $($iteration:literal)*) => {$(
        if const { $iteration < $count } {
            let $index: usize = std::convert::identity($iteration);
            $body
        }
    )*};
}

/// The array of what `$item` gives for each index. With `array::from_fn`, the closure might not be inlined, and would
/// then be compiled without the instruction set.
macro_rules! array_of {
    (2, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1) };
    (4, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1 2 3) };
    (8, |$index:ident| $item:expr) => { array_of!($index, $item, 0 1 2 3 4 5 6 7) };
    ($index:ident, $item:expr, $($iteration:literal)*) => {[$({
        let $index: usize = std::convert::identity($iteration);
        $item
    }),*]};
}
