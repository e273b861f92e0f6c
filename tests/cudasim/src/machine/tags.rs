//! Tells which tensor a pointer was derived from, by a tag in its unused high bits.
//!
//! The tag survives the kernel's address arithmetic, so an overrun is found even when it lands in another operand.
//! Pointers get tags as parameters or as they are loaded from tables, and lose them when stored to global memory.

use std::collections::HashMap;

use crate::memory::{Extent, Memory};

const SHIFT: u32 = 48;
const ADDRESS: u64 = (1 << SHIFT) - 1;

pub(super) struct Tags<'a> {
    pub memory: &'a Memory,
    /// The extent of each tag from 1 on, with the tag in its start, and the parameter that it came from.
    extents: Vec<(Extent, Option<usize>)>,
    /// The tag bits of each tensor that has some, by its address.
    tensors: HashMap<u64, u64>,
}

impl<'a> Tags<'a> {
    pub(super) fn new(memory: &'a Memory) -> Self {
        Self { memory, extents: Vec::new(), tensors: HashMap::new() }
    }

    /// Returns the bits of a new tag, or zero once tags have run out.
    fn add(&mut self, extent: Extent, param: Option<usize>) -> u64 {
        let Ok(tag) = u16::try_from(self.extents.len() + 1) else { return 0 };
        let bits = u64::from(tag) << SHIFT;
        self.extents.push((Extent { start: extent.start | bits, ..extent }, param));
        bits
    }

    pub(super) fn tag_param(&mut self, index: usize, address: u64, bytes: u64) -> u64 {
        address | self.add(self.memory.up_to(address, bytes), Some(index))
    }

    /// Tags a loaded value if it points into a declared tensor.
    pub(super) fn tag_loaded(&mut self, value: u64) -> u64 {
        let Some(tensor) = Memory::is_device_address(value).then(|| self.memory.tensor_at(value)).flatten() else {
            return value;
        };
        let bits = self.tensors.get(&tensor.start).copied().unwrap_or_else(|| self.add(tensor, None));
        self.tensors.insert(tensor.start, bits);
        value | bits
    }

    pub(super) fn untag(&self, value: u64) -> u64 {
        match self.lookup(value) {
            Some((extent, _)) if value.wrapping_sub(extent.start) <= extent.bytes => value & ADDRESS,
            _ => value,
        }
    }

    fn lookup(&self, address: u64) -> Option<(Extent, Option<usize>)> {
        self.extents.get(((address >> SHIFT) as usize).checked_sub(1)?).copied()
    }

    /// The memory that a global address may reach.
    #[inline]
    pub(super) fn extent(&self, address: u64) -> Option<Extent> {
        self.lookup(address).map(|(extent, _)| extent).or_else(|| self.memory.allocation_at(address))
    }

    /// The address without its tag, and the parameter that it came from.
    pub(super) fn origin(&self, address: u64) -> (u64, Option<usize>) {
        self.lookup(address).map_or((address, None), |(_, param)| (address & ADDRESS, param))
    }

    pub(super) fn describe(&self, address: u64) -> String {
        match self.lookup(address) {
            Some((_, Some(param))) => format!("parameter {param}"),
            Some((tensor, None)) => format!("the tensor at {:#x}", tensor.start & ADDRESS),
            None => "an allocation".into(),
        }
    }
}
