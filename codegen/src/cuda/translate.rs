//! Translates a kernel's control flow and addresses to a device function.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use dsc_abi::PAGE_POSITIONS;
use dsc_ir::Format;
use dsc_passes::{Switch, Switches};

use super::SHARED_BYTES;
use super::chips::Profile;
use super::numbers::number_type;
use super::overlap::{Overlap, WAIT, Waiting};
use super::split_rows::Share;
use super::stages::{Need, StageLayout, Storage, lay_out};
use crate::kernel::{
    Address, Index, Item, Kernel, Label, Memory, Operator, Routine, StageId, Statement, Tile, TileOp, Var,
};

/// The alignment of stages, in bytes, which is the size of the widest load.
pub(super) const ALIGNMENT: usize = 16;
/// The fewest rows in a block for which each warp takes rows of its own. With fewer, most threads would be idle.
const LEAST_ROWS_FOR_WARPS: usize = 4;

/// About how many registers addresses, counters and element-wise code take.
const PLAIN_REGISTERS: usize = 56;
const MOST_REGISTERS: usize = 255;
/// The highest estimate of registers that is safely below the 128 which two blocks on a multiprocessor can each have.
const LIGHT_REGISTERS: usize = 96;

/// A device function that does one work item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Function {
    /// The function's source from just after its name: its parameters and its body.
    pub(super) text: String,
    /// The type of each of the kernel's parameters.
    pub(super) params: Vec<String>,
    pub(super) shared_bytes: usize,
    /// The scratch memory that each thread block needs.
    pub(super) scratch_bytes: usize,
    /// An estimate of the registers that each thread needs.
    pub(super) registers: usize,
    /// Whether the function needs so few registers that the assembler may be told to fit two blocks on a
    /// multiprocessor.
    pub(super) is_light: bool,
    /// The blocks that share each work item. If there are several, the function also takes their `SplitGroup`.
    pub(super) members: usize,
}

/// Everything besides the kernel that its device function depends on.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub(super) rows_per_block: usize,
    pub(super) tiles: usize,
    /// The most work items that any step has.
    pub(super) items: usize,
    pub(super) overlap: Overlap,
    /// How many blocks could share a work item before the chip is full.
    pub(super) most_members: usize,
    /// Whether the order of each sum must depend only on the shapes of weights and on positions, whatever the rows of a
    /// step.
    pub(super) is_invariant: bool,
    pub(super) without: Switches,
    pub(super) chip: Profile,
}

impl Setting {
    pub(super) fn uses(&self, switch: Switch) -> bool {
        !self.without.has(switch)
    }

    /// The most shared memory that a block may have without keeping a second block off its multiprocessor. Its threads
    /// have so many `registers`, and its templates take `room` bytes.
    fn most_shared_bytes(&self, registers: usize, room: usize) -> usize {
        let blocks = self.chip.resident_blocks(registers, room.max(SHARED_BYTES)).clamp(1, 2);
        if self.uses(Switch::SharedMemory) { self.chip.shared_bytes(blocks) } else { SHARED_BYTES }
    }
}

/// Translates `kernel` to a device function.
pub(super) fn translate(kernel: &Kernel, setting: Setting) -> Function {
    let eager =
        translate_with(kernel, setting, setting.overlap == Overlap::Prefetch || !setting.uses(Switch::LateWait));
    // The previous launch may still be using the scratch memory, so a function that has any waits at its start.
    if eager.scratch_bytes > 0 { translate_with(kernel, setting, true) } else { eager }
}

/// Translates a kernel once. If it `waits_first`, the function only prefetches before it waits for the previous launch.
fn translate_with(Kernel { routine, params: labels, .. }: &Kernel, setting: Setting, waits_first: bool) -> Function {
    let mut translator = Translator {
        routine,
        labels,
        setting,
        members: 1,
        share: None,
        sums: None,
        room_bytes: 0,
        registers: PLAIN_REGISTERS,
        team: Team::Block,
        tiles: BTreeMap::new(),
        workspaces: Vec::new(),
        params: vec![Pointee::default(); routine.params.len()],
        stages: routine.stages.iter().map(|&stage| Storage::for_stage(stage)).collect(),
        prologue_stages: BTreeSet::new(),
        waiting: Waiting { is_over: setting.overlap == Overlap::None, is_due: false },
        body: String::new(),
        depth: 1,
    };
    translator.after_any_wait(|this| this.waiting.is_due = waits_first);
    translator.work_item();

    let params: Vec<String> = translator.params.iter().map(Pointee::pointer_type).collect();
    let named: String = params
        .iter()
        .zip(labels)
        .map(|(ty, Label { name, holds })| format!("\n    {ty} {name},  // {holds}"))
        .collect();
    let (members, registers) = (translator.members, translator.registers);
    let StageLayout { declarations, shared_bytes, scratch_bytes } =
        lay_out(&translator.stages, translator.room_bytes, setting.most_shared_bytes(registers, translator.room_bytes));
    let is_light = registers <= LIGHT_REGISTERS && setting.uses(Switch::TwoBlocks);
    let split_group = if members > 1 { format!(", const SplitGroup<{members}> split_group") } else { String::new() };
    let member = format!("  [[maybe_unused]] const int64 {} = split_group.member;\n", translator.member());
    let declarations = declarations + if members > 1 { &member } else { "" };
    let text = format!(
        "({named}\n    char* shared, char* scratch, const Block block, const int64 tile{split_group}) {{\n\
         {declarations}{}}}\n",
        translator.body
    );
    Function { text, params, shared_bytes, scratch_bytes, registers, is_light, members }
}

/// The threads that carry out a statement together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Team {
    Block,
    Warp,
}

impl Team {
    /// The C++ call that gives a thread's index in the team, and the constant that counts the team's threads.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Block => ("thread()", "THREADS"),
            Self::Warp => ("lane()", "WARP"),
        }
    }
}

/// The state of translating one kernel. The other modules of the back end add the methods for their statements.
pub(super) struct Translator<'k> {
    pub(super) routine: &'k Routine,
    labels: &'k [Label],
    pub(super) setting: Setting,
    /// How many blocks share a work item.
    pub(super) members: usize,
    /// The columns that this block has, while a split group shares a row.
    pub(super) share: Option<Share>,
    /// The stage of a dot's sums, while its epilogue is emitted. A load from that stage becomes the variable `sum`.
    pub(super) sums: Option<Memory>,
    room_bytes: usize,
    registers: usize,
    pub(super) team: Team,
    /// The definition of each tile. A reduction is listed as the load of its result.
    pub(super) tiles: BTreeMap<Tile, TileOp>,
    /// Stages that primitives use during one call, by their size.
    workspaces: Vec<(usize, StageId)>,
    params: Vec<Pointee>,
    stages: Vec<Storage>,
    /// The stages that the prologue fills.
    pub(super) prologue_stages: BTreeSet<StageId>,
    pub(super) waiting: Waiting,
    pub(super) body: String,
    depth: usize,
}

/// The use that the code so far has made of a parameter, from which its C++ type follows.
#[derive(Clone, Copy, Default)]
struct Pointee {
    format: Option<Format>,
    is_stack: bool,
    is_written: bool,
}

impl Pointee {
    fn pointer_type(&self) -> String {
        let (constant, number) = (if self.is_written { "" } else { "const " }, self.format.map_or("void", number_type));
        // The compiler may move a load through a `__restrict__` pointer above the wait for the previous launch. Only
        // the tables of stacks are known here to be written by no launch.
        format!("{constant}{number}*{}", if self.is_stack { " const* __restrict__" } else { "" })
    }
}

impl Translator<'_> {
    fn work_item(&mut self) {
        let Routine { prologue, body, .. } = self.routine;
        if let ([], [Statement::Parallel { var, body, .. }], 1) =
            (&prologue[..], &body[..], self.setting.rows_per_block)
            && self.split_row(*var, body)
        {
            return;
        }
        self.statements(prologue);
        // A prologue that needs no wait runs beside the previous launch, which keeps memory busy meanwhile.
        let has_prologue_run = self.setting.overlap != Overlap::None && !self.body.contains(WAIT);
        let earliest = if has_prologue_run { self.body.len() } else { 0 };
        self.prologue_stages = (0..self.stages.len()).filter(|&nth| self.stages[nth].is_used).map(StageId).collect();
        let shared = self.split_columns(body).or_else(|| self.split_matrices(body));
        let body = shared.as_ref().unwrap_or(body);
        self.statements(body);
        self.insert(earliest, |this| this.prefetch(body, has_prologue_run));
    }

    pub(super) fn statements(&mut self, statements: &[Statement]) {
        for (nth, statement) in statements.iter().enumerate() {
            let mut is_done = false;
            self.after_any_wait(|this| match statement {
                Statement::Dot(_) | Statement::DotEncoded(_) => {
                    is_done = this.dots(statement, None, &statements[nth + 1..])
                }
                _ => this.statement(statement),
            });
            if is_done {
                return;
            }
        }
    }

    /// Emits index definitions in the middle of a statement. Any wait that they need goes before that whole statement.
    pub(super) fn lets(&mut self, lets: &[Statement]) {
        lets.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Let(var, index) => {
                let index = self.index(index);
                self.line(format!("const int64 {var} = {index};"));
            }
            Statement::Loop { var, start, end, step, body } => {
                self.repeat(*var, start, end, *step, body);
            }
            Statement::Parallel { var, count, private, body } => self.parallel(*var, count, private, body),
            Statement::IfLess { left, right, then, otherwise } => {
                let (left, right) = (self.index(left), self.index(right));
                self.block(format!("if ({left} < {right})"), |this| this.statements(then));
                self.block("else", |this| this.statements(otherwise));
            }
            Statement::Composite(composite) => self.composite(composite),
            Statement::Define(tile, op) => self.define(*tile, op),
            Statement::Store(window, tile) => self.store(window, *tile),
            Statement::Dot(_) | Statement::DotEncoded(_) => unreachable!("a dot needs to know what follows it"),
            Statement::Pack { numbers, to } => self.pack(numbers, to),
            Statement::Unpack { from, numbers } => self.unpack(from, &Index::ZERO, numbers),
            Statement::DecodeRow { matrix, row, numbers } => self.unpack(matrix, row, numbers),
            Statement::RoundToInt8 { numbers, len, to } => self.round_to_int8(numbers, *len, to),
            Statement::BestBegin { state } => self.best_begin(*state),
            Statement::BestOffer { state, scores, count, first } => self.best_offer(*state, scores, count, first),
            Statement::BestEnd { state, output } => self.best_end(*state, output),
            Statement::TopK { values, len, k, output } => self.top_k(values, *len, *k, output),
            Statement::Sort { choices, slots, groups, output } => self.sort(choices, slots, *groups, output),
            Statement::AttendBegin { state, queries, rows, position, scale } => {
                self.attend_begin(*state, queries, rows, position, *scale);
            }
            Statement::AttendTile { state, keys, values, count, position } => {
                self.attend_tile(*state, keys, values, count, position);
            }
            Statement::AttendNextPart { .. } => unreachable!("invariant plans leave a GPU to split by itself"),
            Statement::AttendEnd { state, output } => self.attend_end(*state, output),
        }
    }

    fn repeat(&mut self, var: Var, start: &Index, end: &Index, step: usize, body: &[Statement]) {
        let counts_up = *start == Index::ZERO && step == 1;
        match (end, body) {
            (&Index::Constant(count), [only @ (Statement::Dot(_) | Statement::DotEncoded(_))])
                if counts_up && self.setting.uses(Switch::DotPipeline) =>
            {
                self.dots(only, Some((var, count)), &[]);
            }
            (&Index::Constant(count), _) if counts_up && self.fits_lanes(body) => self.loop_in_lanes(count, body),
            _ => {
                let start = self.index(start);
                self.counted(var, &start, end, &step.to_string(), body);
            }
        }
    }

    fn counted(&mut self, var: Var, start: &str, end: &Index, step: &str, body: &[Statement]) {
        let end = self.index(end);
        // The bodies are long, and unrolling them would only cost registers.
        self.line("#pragma unroll 1");
        self.block(format!("for (int64 {var} = {start}; {var} < {end}; {var} += {step})"), |this| {
            this.statements(body)
        });
    }

    fn parallel(&mut self, var: Var, count: &Index, private: &[StageId], body: &[Statement]) {
        if self.most_rows(count) > 1 && self.flatten(var, count, body) {
            return;
        }
        if self.most_rows(count) < LEAST_ROWS_FOR_WARPS || self.team == Team::Warp {
            return self.counted(var, "0", count, "1", body);
        }
        private.iter().for_each(|stage| self.stages[stage.0].is_per_warp = true);
        self.team = Team::Warp;
        self.counted(var, "warp()", count, "WARPS", body);
        self.team = Team::Block;
        self.barrier();
    }

    /// The expected maximum of a count of rows: a constant, the block's rows, or about a page of entries. It is no
    /// bound, so code that is chosen by it has to work for any count.
    pub(super) fn most_rows(&self, count: &Index) -> usize {
        match count {
            Index::Constant(rows) => *rows,
            Index::Item(Item::Rows) => self.setting.rows_per_block,
            _ => PAGE_POSITIONS,
        }
    }

    /// Whether a count of rows may be more than `limit` at run time.
    pub(super) fn may_exceed(&self, count: &Index, limit: usize) -> bool {
        !matches!(count, Index::Constant(_) | Index::Item(Item::Rows)) || self.most_rows(count) > limit
    }

    pub(super) fn index(&mut self, index: &Index) -> String {
        match index {
            Index::Constant(constant) => constant.to_string(),
            Index::Var(var) => var.to_string(),
            Index::Item(Item::FirstRow) => "(int64)block.first_row".to_owned(),
            Index::Item(Item::Rows) => "(int64)block.rows".to_owned(),
            Index::Item(Item::Group) => "(int64)block.group".to_owned(),
            Index::Item(Item::Tile) => "tile".to_owned(),
            Index::Read(address) => format!("(int64){}", self.element(address, "")),
            Index::Binary(operator, operands) => {
                let [left, right] = operands.each_ref().map(|operand| {
                    let needs_brackets = matches!(operand, Index::Binary(inner, _) if !binds_first(*inner, *operator));
                    let text = self.index(operand);
                    if needs_brackets { format!("({text})") } else { text }
                });
                match operator.symbol() {
                    Some(symbol) => format!("{left} {symbol} {right}"),
                    None => format!("at_most({left}, {right})"),
                }
            }
        }
    }

    fn base(&mut self, address: &Address) -> String {
        match &address.memory {
            Memory::Stage(stage) => {
                self.note_use(*stage);
                stage.to_string()
            }
            Memory::Param(param) => {
                self.params[*param].format = Some(address.format);
                self.waiting.is_due |= !self.setting.overlap.is_settled(*param);
                self.labels[*param].name.clone()
            }
            Memory::Stacked(param, entry) => {
                self.params[*param] = Pointee { format: Some(address.format), is_stack: true, is_written: false };
                format!("{}[{}]", self.labels[*param].name, self.index(entry))
            }
        }
    }

    pub(super) fn pointer(&mut self, address: &Address) -> String {
        let base = self.base(address);
        if address.offset == Index::ZERO { base } else { format!("{base} + ({})", self.index(&address.offset)) }
    }

    /// The C++ expression for the number at `further` elements past `address`. `further` is a sum in C++, and may be
    /// empty.
    pub(super) fn element(&mut self, address: &Address, further: &str) -> String {
        let (base, offset) = (self.base(address), self.index(&address.offset));
        match (&address.offset, further) {
            (_, "") => format!("{base}[{offset}]"),
            (&Index::Constant(0), _) => format!("{base}[{further}]"),
            _ => format!("{base}[{offset} + {further}]"),
        }
    }

    /// Records a write, which makes a parameter's pointer mutable and has to follow the wait for the previous launch.
    pub(super) fn note_write(&mut self, address: &Address) {
        if let Memory::Param(param) = address.memory {
            self.params[param].is_written = true;
            self.waiting.is_due = true;
        }
    }

    pub(super) fn note_use(&mut self, stage: StageId) {
        self.stages[stage.0].is_used = true;
    }

    /// Emits the `rest` of a kernel, which the last block of a split group runs alone. Any earlier stage that it uses
    /// was filled by all members, and so becomes [`Need::Joint`].
    pub(super) fn join_stages(&mut self, rest: impl FnOnce(&mut Self)) {
        let were_used: Vec<bool> = self.stages.iter_mut().map(|stage| mem::take(&mut stage.is_used)).collect();
        rest(self);
        for (stage, _) in self.stages.iter_mut().zip(were_used).filter(|&(_, was_used)| was_used) {
            if mem::replace(&mut stage.is_used, true) {
                stage.need = Need::Joint;
            }
        }
    }

    /// A constant of C++ that says whether these numbers of bf16 lie in global memory.
    pub(super) fn is_global(&self, address: &Address) -> String {
        if let Memory::Stage(stage) = address.memory { format!("{stage}_is_global") } else { "true".to_owned() }
    }

    /// Makes the room at least `bytes` long, for the next call of a template.
    pub(super) fn reserve_room(&mut self, bytes: usize) {
        self.room_bytes = self.room_bytes.max(bytes.next_multiple_of(ALIGNMENT));
    }

    /// Puts a stage that no code has used yet in the room, unless it has more than `most_bytes`. Returns whether it
    /// has.
    pub(super) fn move_to_room(&mut self, stage: StageId, most_bytes: usize) -> bool {
        let storage = &mut self.stages[stage.0];
        let (bytes, is_unused) = (storage.bytes(), !storage.is_used);
        let moves = is_unused && bytes <= most_bytes;
        if moves {
            storage.need = Need::Room;
            self.reserve_room(bytes);
        }
        moves
    }

    /// Raises the estimate of the function's registers, for a template that keeps `numbers` numbers in each thread.
    pub(super) fn need_registers(&mut self, numbers: usize) {
        self.registers = self.registers.max(PLAIN_REGISTERS + numbers).min(MOST_REGISTERS);
    }

    /// Two arguments of a template: the prelude's `SplitGroup` of `members` blocks, and a pointer to `ty` at which each
    /// block leaves `words` words for the last.
    pub(super) fn split_group(&mut self, members: usize, ty: &str, words: usize) -> String {
        if members == 1 {
            return "SplitGroup<1>{}, nullptr".to_owned();
        }
        self.members = members;
        format!("split_group, ({ty}*){}", self.add_storage(Format::F32, words, Need::Global))
    }

    /// A new stage for the current team.
    pub(super) fn add_storage(&mut self, format: Format, count: usize, need: Need) -> StageId {
        self.stages.push(Storage { format, count, is_per_warp: self.team == Team::Warp, need, is_used: true });
        StageId(self.stages.len() - 1)
    }

    /// A new stage of f32 for the current team.
    pub(super) fn add_stage(&mut self, count: usize) -> StageId {
        self.add_storage(Format::F32, count, Need::Hot)
    }

    /// A stage of f32 that the block may use until it next synchronises.
    pub(super) fn workspace(&mut self, count: usize) -> StageId {
        if let Some(&(_, stage)) = self.workspaces.iter().find(|(size, _)| *size == count) {
            return stage;
        }
        let stage = self.add_stage(count);
        self.workspaces.push((count, stage));
        stage
    }

    /// Emits a barrier, after which the team's writes are visible to all of it and its reads are finished.
    pub(super) fn barrier(&mut self) {
        self.line(if self.team == Team::Block { "__syncthreads();" } else { "__syncwarp();" });
    }

    pub(super) fn line(&mut self, text: impl AsRef<str>) {
        self.body += &format!("{}{}\n", "  ".repeat(self.depth), text.as_ref());
    }

    pub(super) fn block(&mut self, header: impl AsRef<str>, body: impl FnOnce(&mut Self)) {
        self.line(format!("{} {{", header.as_ref()).trim_start());
        // The block may not run, so a wait inside it does not count afterwards.
        let had_waited = self.waiting.is_over;
        self.indented(1, body);
        self.waiting.is_over = had_waited;
        self.line("}");
    }

    /// Emits code at the byte `at` of the body.
    pub(super) fn insert(&mut self, at: usize, emit: impl FnOnce(&mut Self)) {
        let mut body = mem::take(&mut self.body);
        emit(self);
        body.insert_str(at, &self.body);
        self.body = body;
    }

    pub(super) fn indented(&mut self, levels: usize, body: impl FnOnce(&mut Self)) {
        self.depth += levels;
        body(self);
        self.depth -= levels;
    }
}

/// Whether `inner` needs no brackets on either side of `outer`.
fn binds_first(inner: Operator, outer: Operator) -> bool {
    use Operator::{Add, Min, Mul, Sub};
    matches!((inner, outer), (Min, _) | (_, Min | Add) | (Mul, Sub))
}
