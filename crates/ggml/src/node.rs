//! A tensor of ggml's, with names in place of the numbers that change between releases.

use crate::{abi, host};
use kukri::{DType, Error, Format, Result};
use std::ffi::CStr;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;

/// Two are equal if they are the same tensor.
#[derive(Clone, Copy)]
pub struct Node<'a>(pub &'a abi::Tensor);

impl<'a> Node<'a> {
    /// About as many as [`Node::describe`] adds.
    pub const KEY_WORDS: usize = 48;

    /// # Safety
    /// The pointer is null, or a tensor that lives for `'a`.
    pub unsafe fn at(tensor: *const abi::Tensor) -> Option<Node<'a>> {
        // SAFETY: the caller's promise.
        unsafe { tensor.as_ref() }.map(Node)
    }

    pub fn name(self) -> &'a str {
        CStr::from_bytes_until_nul(&self.0.name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    /// As ggml names it. For `UNARY` and `GLU`, the function.
    pub fn op(self) -> &'static str {
        let (host, function) = (host::get(), self.0.parameters[0] as u32);
        match name(host.ggml_op_name, self.0.op) {
            "UNARY" => name(host.ggml_unary_op_name, function),
            "GLU" => name(host.ggml_glu_op_name, function),
            op => op,
        }
    }

    pub fn is_leaf(self) -> bool {
        self.op() == "NONE" && self.0.viewed.is_null()
    }

    /// Whether its operation writes anything.
    pub fn has_work(self) -> bool {
        !self.is_empty() && !matches!(self.op(), "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    /// Whether it is part of llama.cpp's cache of keys, values or states.
    pub fn is_cache(self) -> bool {
        self.root().name().starts_with("cache_")
    }

    pub fn has_flag(self, flag: i32) -> bool {
        self.0.flags & flag != 0
    }

    pub fn optional(self, slot: usize) -> Option<Node<'a>> {
        // SAFETY: a tensor's sources live as long as it.
        unsafe { Node::at(self.0.sources[slot]) }
    }

    /// One that the operation always has.
    pub fn source(self, slot: usize) -> Node<'a> {
        self.optional(slot).expect("the operation has this source")
    }

    /// With their slots.
    pub fn sources(self) -> impl Iterator<Item = (usize, Node<'a>)> {
        (0..self.0.sources.len()).filter_map(move |slot| Some((slot, self.optional(slot)?)))
    }

    /// The tensor that owns the memory: the one that this views, or itself.
    pub fn root(self) -> Node<'a> {
        // SAFETY: a view lives no longer than what it views.
        unsafe { Node::at(self.0.viewed) }.unwrap_or(self)
    }

    pub fn buffer(self) -> Option<&'a abi::Buffer> {
        // SAFETY: a tensor is not used after its buffer is freed.
        unsafe { self.0.buffer.as_ref().or(self.root().0.buffer.as_ref()) }
    }

    /// Whether ggml's allocator placed it, and so gives its memory to other tensors in turn.
    pub fn is_scratch(self) -> bool {
        self.buffer().is_none_or(|buffer| buffer.usage == abi::USAGE_COMPUTE)
    }

    pub fn integer(self, index: usize) -> i32 {
        self.0.parameters[index]
    }

    pub fn float(self, index: usize) -> f32 {
        f32::from_bits(self.integer(index) as u32)
    }

    /// With the outermost axis first, as in Kukri.
    pub fn shape(self) -> [usize; 4] {
        let [a, b, c, d] = self.0.lens;
        [d, c, b, a]
    }

    /// In bytes, in the same order.
    pub fn strides(self) -> [usize; 4] {
        let [a, b, c, d] = self.0.strides;
        [d, c, b, a]
    }

    /// The last `rank` lengths, if there is nothing in front of them.
    pub fn shape_of_rank(self, rank: usize) -> Result<Vec<usize>> {
        require(self.0.lens[rank..].iter().all(|&len| len == 1), "so many axes")?;
        Ok(self.shape()[4 - rank..].to_vec())
    }

    /// Without the leading axes of length one, but at least two.
    pub fn rank(self) -> usize {
        (2..4).rfind(|&axis| self.0.lens[axis] > 1).map_or(2, |axis| axis + 1)
    }

    pub fn is_empty(self) -> bool {
        self.0.lens.contains(&0)
    }

    pub fn is_contiguous(self) -> bool {
        (host::get().ggml_is_contiguous)(self.0)
    }

    /// Whether it is all of a contiguous tensor's values, in their order.
    pub fn is_all_of(self, other: Node) -> bool {
        let starts_alike = self.root() == other.root() && self.0.view_offset == other.0.view_offset;
        starts_alike && self.is_contiguous() && other.is_contiguous() && self.bytes() == other.bytes()
    }

    /// From the first byte to the last.
    pub fn bytes(self) -> usize {
        (host::get().ggml_nbytes)(self.0)
    }

    pub fn addresses(self) -> Range<usize> {
        self.0.address..self.0.address + self.bytes()
    }

    pub fn type_name(self) -> &'static str {
        name(host::get().ggml_type_name, self.0.type_id)
    }

    /// Kukri's format of the same number, if its blocks have the host's size.
    pub fn format(self) -> Result<Format> {
        static KNOWN: [OnceLock<Option<Format>>; 64] = [const { OnceLock::new() }; 64];
        let (host, id) = (host::get(), self.0.type_id);
        let agrees = |format: &Format| {
            let own = [format.description().block_len as usize, format.description().block_bytes as usize];
            // SAFETY: the type is that of one of the host's tensors.
            own == unsafe { [(host.ggml_blck_size)(id), (host.ggml_type_size)(id)] }
        };
        let find = || Format::named().find(|format| format.ggml_id() == Some(id)).filter(agrees);
        KNOWN.get(id as usize).and_then(|known| *known.get_or_init(find)).ok_or_else(|| declined(self.type_name()))
    }

    pub fn dtype(self) -> Result<DType> {
        if let Format::Dense(dtype) = self.format()? { Ok(dtype) } else { Err(declined(self.type_name())) }
    }

    pub fn is_quantized(self) -> bool {
        self.format().is_ok_and(|format| !matches!(format, Format::Dense(_)))
    }

    /// Adds all that its translation depends on to a key. `place` gives what stands for the memory of a tensor.
    pub fn describe(self, key: &mut Vec<usize>, place: impl Fn(Node) -> usize) {
        key.push(self.0.op as usize);
        key.extend(bytemuck::cast::<_, [usize; size_of::<[i32; 16]>() / size_of::<usize>()]>(self.0.parameters));
        for (slot, operand) in self.sources().chain([(usize::MAX, self)]) {
            key.extend([slot, operand.0.type_id as usize, operand.0.view_offset, place(operand)]);
            key.extend(operand.0.lens.into_iter().chain(operand.0.strides));
        }
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

/// `value` comes from a tensor of the host's, and so is one that it can name.
fn name(names: host::Names, value: u32) -> &'static str {
    // SAFETY: the names are constants.
    unsafe { CStr::from_ptr(names(value)) }.to_str().unwrap_or_default()
}

/// Why a node is left to another backend.
pub fn declined(what: &str) -> Error {
    kukri::ops::Error::Setting(format!("it cannot take {what} here")).into()
}

pub fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(declined(otherwise)) }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
