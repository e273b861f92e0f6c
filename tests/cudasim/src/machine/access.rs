//! Executes loads, stores and atomics, and checks their addresses. The lanes of one access nearly always lie in one
//! extent, so the first lane's extent is looked up and all lanes are checked against it at once. That is repeated for
//! any lanes that lie elsewhere.

use std::cell::RefCell;
use std::ops::Range;

use super::Fault;
use super::counts::Counts;
use super::global::{BlockClock, GlobalRaces};
use super::races::{Kind, Races};
use super::tags::Tags;
use super::warp_wide::InFlight;
use super::watch::Fidelity;
use crate::error::Status;
use crate::lanes::{LANES, Mask, Registers, each, lanes_of, mask_where};
use crate::memory::{Extent, Memory};
use crate::program::{
    Access, Action, Instruction, LOCAL_WINDOW, Program, SHARED_STRIDE, SHARED_WINDOW, Slot, WarpWide,
};
use crate::ptx::Space;

/// The data of an access: for each of its 4-byte words, the word of each lane.
pub(super) type Words = [[u32; LANES]; 8];

/// All the memory that a block can reach, with the checks on it. Shared and local memory are stored with every bit
/// flipped, like global memory, so that zeros read as poison.
pub(super) struct Spaces<'a> {
    pub program: &'a Program,
    pub fidelity: Fidelity,
    /// The race detector of shared memory.
    pub races: Races,
    pub global_races: &'a RefCell<GlobalRaces>,
    pub clock: BlockClock,
    /// Whether every warp that executed `griddepcontrol.launch_dependents` had passed its wait, or `None` if no warp
    /// has executed it.
    pub trigger: Option<bool>,
    /// How many instructions the warps have executed.
    pub instructions: u64,
    /// The asynchronous work of each warp.
    pub in_flight: Vec<InFlight<'a>>,
    pub counts: Option<Counts>,
    pub tags: Tags<'a>,
    pub shared: Vec<u8>,
    /// The ranges of `shared` that hold the dynamic shared memory, and then each variable.
    shared_parts: Vec<Range<usize>>,
    pub shared_is_dirty: bool,
    /// Whether the block has stored anything in global memory.
    pub has_stored: bool,
    /// Whether any block has updated global memory atomically.
    pub has_signalled: bool,
    /// The local memory, which has a frame for each thread.
    local: Vec<u8>,
}

/// Lanes whose accesses have been checked, and where their data is.
pub(super) struct Target {
    pub lanes: Mask,
    pub space: Space,
    /// The address and the size of the extent.
    pub start: u64,
    pub bytes: u64,
    pub host: *mut u8,
    flip: u32,
    /// Each lane's offset in the extent. A lane that takes no part has a valid one too, so that reading needs no mask.
    pub offsets: [u64; LANES],
}

impl<'a> Spaces<'a> {
    pub(super) fn new(
        program: &'a Program,
        tags: Tags<'a>,
        global_races: &'a RefCell<GlobalRaces>,
        dynamic_bytes: usize,
        warps: usize,
    ) -> Self {
        let start = program.shared_variables.last().map_or(0, |last| last.end.next_multiple_of(16));
        let dynamic = start..start + dynamic_bytes;
        let writes = program.code.iter().filter_map(|instruction| match instruction.action {
            Action::Store(access) | Action::Atomic(access, _) | Action::CopyAsync { to: access, .. } => Some(access),
            Action::WarpWide(WarpWide::StoreMatrices { rows, .. }) => Some(rows),
            _ => None,
        });
        let shared_writes = writes.filter(|access| matches!(access.space, Space::Shared | Space::Generic));
        let granule = shared_writes.map(|access| access.bytes()).fold(16, usize::min);
        Self {
            program,
            fidelity: Fidelity::Full,
            global_races,
            clock: BlockClock::default(),
            trigger: None,
            instructions: 0,
            races: Races::new(dynamic.end, granule, warps),
            in_flight: (0..warps).map(|_| InFlight::default()).collect(),
            counts: None,
            tags,
            shared: vec![0; dynamic.end],
            shared_parts: [dynamic].into_iter().chain(program.shared_variables.iter().cloned()).collect(),
            shared_is_dirty: false,
            has_stored: false,
            has_signalled: false,
            local: vec![0; program.local_bytes * warps * LANES],
        }
    }

    pub(super) fn start_block(&mut self, clock: BlockClock) {
        (self.clock, self.trigger) = (clock, None);
        self.races.block_barrier();
        self.local.fill(0);
        self.in_flight.fill_with(InFlight::default);
        self.has_stored = false;
        if std::mem::take(&mut self.shared_is_dirty) {
            self.shared.fill(0);
        }
    }

    #[inline(always)]
    pub(super) fn load(&mut self, at: Site, access: &Access, registers: &mut Registers) -> Result<(), Fault> {
        let (slots, ty) = (&at.instruction.slots, access.ty);
        let addresses = addresses(registers, slots[access.elements], access);
        let mut rest = at.lanes;
        while rest != 0 {
            let target = self.locate(at.warp, rest, &addresses, access)?;
            rest &= !target.lanes;
            self.watch(at, Kind::Read, &target, access, |_, _| false)?;
            self.count(at, Kind::Read, &target, access);
            if (ty.bytes(), access.elements) == (4, 4) {
                slots.iter().zip(target.read_wide()).for_each(|(&slot, word)| registers.set(slot, target.lanes, word));
                continue;
            }
            for (element, &slot) in slots[..access.elements].iter().enumerate() {
                let offset = element * ty.bytes();
                match ty.bytes() {
                    4 => registers.set(slot, target.lanes, target.read::<u32>(offset)),
                    8 => {
                        let (low, high) = (target.read::<u32>(offset), target.read::<u32>(offset + 4));
                        let mut values = each(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]));
                        for lane in lanes_of(target.lanes & mask_where(|lane| Memory::is_device_address(values[lane])))
                        {
                            values[lane] = self.tags.tag_loaded(values[lane]);
                        }
                        registers.set(slot, target.lanes, values);
                    }
                    bytes => {
                        let values = if bytes == 2 { target.read::<u16>(offset) } else { target.read::<u8>(offset) };
                        registers.set(slot, target.lanes, each(|lane| ty.extend(values[lane].into()) as u32));
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn store(&mut self, at: Site, access: &Access, registers: &Registers) -> Result<(), Fault> {
        let (slots, width) = (&at.instruction.slots, access.ty.bytes());
        let addresses = addresses(registers, slots[0], access);
        let mut rest = at.lanes;
        while rest != 0 {
            let target = self.locate(at.warp, rest, &addresses, access)?;
            rest &= !target.lanes;
            let mut words = Words::default();
            for (element, &slot) in slots[1..=access.elements].iter().enumerate() {
                let (word, shift) = (element * width / 4, element * width % 4 * 8);
                if width == 8 {
                    let mut values = registers.get::<u64>(slot);
                    if target.space == Space::Global {
                        values = values.map(|value| self.tags.untag(value));
                    }
                    words[word] = each(|lane| values[lane] as u32);
                    words[word + 1] = each(|lane| (values[lane] >> 32) as u32);
                } else {
                    let (values, kept) = (registers.get::<u32>(slot), u32::MAX >> (32 - 8 * width));
                    words[word] = each(|lane| words[word][lane] | (values[lane] & kept) << shift);
                }
            }
            self.put(at, &target, access, &words)?;
        }
        Ok(())
    }

    /// Carries out a store whose places and data are known.
    #[inline(always)]
    pub(super) fn put(&mut self, at: Site, target: &Target, access: &Access, words: &Words) -> Result<(), Fault> {
        self.watch(at, Kind::Write, target, access, |a, b| words.iter().all(|word| word[a] == word[b]))?;
        self.count(at, Kind::Write, target, access);
        if target.space == Space::Shared {
            let (first, last) =
                target.offsets.iter().fold((u32::MAX, 0), |(a, b), &at| (a.min(at as u32), b.max(at as u32)));
            let unfenced = self.in_flight[at.warp].unfenced.get_or_insert(first..last);
            *unfenced = unfenced.start.min(first)..unfenced.end.max(last + access.bytes() as u32);
        }
        self.has_stored |= target.space == Space::Global;
        target.write(words, access.bytes());
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        at: Site,
        access: &Access,
        update: fn(u64, u64, u64) -> u64,
        registers: &mut Registers,
    ) -> Result<(), Fault> {
        let slots = &at.instruction.slots;
        let addresses = addresses(registers, slots[1], access);
        let operands = [slots[2], slots[3]].map(|slot| registers.get::<u64>(slot).map(|bits| access.ty.extend(bits)));
        let (mut olds, mut words) = ([0; LANES], Words::default());
        for lane in lanes_of(at.lanes) {
            let target = self.locate(at.warp, 1 << lane, &addresses, access)?;
            self.watch(at, Kind::Atomic, &target, access, |_, _| false)?;
            self.has_signalled |= target.space == Space::Global;
            let word = |offset| u64::from(target.read::<u32>(offset)[lane]);
            olds[lane] = access.ty.extend(word(0) | if access.bytes() == 8 { word(4) << 32 } else { 0 });
            let new = update(olds[lane], operands[0][lane], operands[1][lane]);
            (words[0][lane], words[1][lane]) = (new as u32, (new >> 32) as u32);
            target.write(&words, access.bytes());
        }
        registers.set(slots[0], at.lanes, olds);
        Ok(())
    }

    /// Checks the first of `lanes`, and as many others as lie in the same extent.
    #[inline(always)]
    pub(super) fn locate(
        &mut self,
        warp: usize,
        lanes: Mask,
        addresses: &[u64; LANES],
        access: &Access,
    ) -> Result<Target, Fault> {
        let (first, bytes) = (lanes.trailing_zeros() as usize, access.bytes() as u64);
        let (space, extent) = self.extent(warp, addresses[first], access.space);
        let limit = (extent.bytes + 1).saturating_sub(bytes);
        let mut offsets = each(|lane| addresses[lane].wrapping_sub(extent.start));
        let valid = lanes & mask_where(|lane| (offsets[lane] < limit) & (addresses[lane] & (bytes - 1) == 0));
        if valid >> first & 1 == 0 {
            return Err(self.refuse(first, addresses[first], bytes, space, extent));
        }
        if valid != !0 {
            offsets = each(|lane| if valid >> lane & 1 == 0 { offsets[first] } else { offsets[lane] });
        }
        if space == Space::Local {
            offsets = each(|lane| offsets[lane] + lane as u64 * extent.bytes);
        }
        let flip = u32::from_ne_bytes([extent.flip; 4]);
        Ok(Target { lanes: valid, space, start: extent.start, bytes: extent.bytes, host: extent.host, flip, offsets })
    }

    /// The memory that `address` may reach. For local memory that is the frame of the warp's first lane.
    #[inline(always)]
    fn extent(&mut self, warp: usize, address: u64, named: Space) -> (Space, Extent) {
        let within =
            |bytes: &mut [u8], start| Extent { start, bytes: bytes.len() as u64, host: bytes.as_mut_ptr(), flip: !0 };
        match address & !u64::from(u32::MAX) {
            SHARED_WINDOW if named != Space::Global => {
                let nearest = (address - SHARED_WINDOW + SHARED_STRIDE / 2) / SHARED_STRIDE;
                let part = self.shared_parts.get((nearest as usize).wrapping_sub(1)).cloned();
                let start = SHARED_WINDOW + nearest * SHARED_STRIDE;
                (Space::Shared, part.map_or(Extent::EMPTY, |part| within(&mut self.shared[part], start)))
            }
            LOCAL_WINDOW if named != Space::Global => {
                let frame = self.program.local_bytes;
                let frames = within(&mut self.local[warp * LANES * frame..], LOCAL_WINDOW);
                (Space::Local, Extent { bytes: frame as u64, ..frames })
            }
            _ => (Space::Global, self.tags.extent(address).unwrap_or(Extent::EMPTY)),
        }
    }

    #[cold]
    fn refuse(&self, lane: usize, address: u64, bytes: u64, space: Space, extent: Extent) -> Fault {
        let owner = match space {
            Space::Shared if extent.start == SHARED_WINDOW + SHARED_STRIDE => "dynamic shared memory".into(),
            Space::Shared => "a shared variable".into(),
            Space::Local => "local memory".into(),
            _ => self.tags.describe(address),
        };
        let place = match extent.start {
            0 => format!("{address:#x}, which is in no allocation"),
            start => {
                format!("offset {} of {owner}, which has {} bytes", address.wrapping_sub(start) as i64, extent.bytes)
            }
        };
        if extent.start != 0 && !address.is_multiple_of(bytes) {
            Fault::new(Status::MisalignedAddress, lane, format!("misaligned access of {bytes} bytes at {place}"))
        } else {
            Fault::new(Status::IllegalAddress, lane, format!("out-of-range access of {bytes} bytes at {place}"))
        }
    }
}

/// An instruction, with the warp and the lanes that execute it.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub instruction: &'a Instruction,
    pub warp: usize,
    pub lanes: Mask,
}

impl Target {
    /// Reads a `T` at `offset` within each lane's access. The bits above a narrow `T` mean nothing.
    #[inline(always)]
    pub(super) fn read<T: Copy + Default + Into<u32>>(&self, offset: usize) -> [u32; LANES] {
        let values = self.gather::<T>(offset);
        each(|lane| values[lane].into() ^ self.flip)
    }

    /// Reads four words from each lane, which is faster than four calls of [`Self::read`].
    #[inline(always)]
    pub(super) fn read_wide(&self) -> [[u32; LANES]; 4] {
        let mut words = [[0; LANES]; 4];
        for (lane, vector) in self.gather::<[u32; 4]>(0).into_iter().enumerate() {
            (0..4).for_each(|word| words[word][lane] = vector[word] ^ self.flip);
        }
        words
    }

    #[inline(always)]
    fn gather<T: Copy + Default>(&self, offset: usize) -> [T; LANES] {
        // SAFETY: `locate` checked every offset, for the whole access, against memory that outlives the launch.
        each(|lane| unsafe { self.host.add(self.offsets[lane] as usize + offset).cast::<T>().read_unaligned() })
    }

    #[inline(always)]
    pub(super) fn write(&self, words: &Words, bytes: usize) {
        for lane in lanes_of(self.lanes) {
            // SAFETY: `locate` checked the offset of each of these lanes, for the whole access, against memory that
            // outlives the launch.
            unsafe {
                let place = self.host.add(self.offsets[lane] as usize);
                match bytes {
                    1 => place.write((words[0][lane] ^ self.flip) as u8),
                    2 => place.cast::<u16>().write_unaligned((words[0][lane] ^ self.flip) as u16),
                    _ => (0..bytes / 4)
                        .for_each(|at| place.cast::<u32>().add(at).write_unaligned(words[at][lane] ^ self.flip)),
                }
            }
        }
    }
}

/// The generic address in each lane.
#[inline(always)]
pub(super) fn addresses(registers: &Registers, base: Slot, access: &Access) -> [u64; LANES] {
    let window = match access.space {
        Space::Shared => SHARED_WINDOW,
        Space::Local => LOCAL_WINDOW,
        _ => {
            let bases = registers.get::<u64>(base);
            return each(|lane| bases[lane].wrapping_add(access.offset));
        }
    };
    let bases = registers.get::<u32>(base);
    each(|lane| window + u64::from(bases[lane].wrapping_add(access.offset as u32)))
}
