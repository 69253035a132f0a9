//! In-memory trees. Each tree is stored as the bytes of its Git object and edited in place.
//! Subtrees are shared between versions, and copied on write.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{ObjectId, ObjectKind};
use crate::journal_offset::JournalOffset;
use crate::{Error, Result};

/// A directory: a Git tree object, with its subtrees and the journal offsets of its files.
#[derive(Clone)]
pub struct Tree {
    data: Vec<u8>,
    /// The offset of each entry in `data`.
    entry_offsets: Vec<u32>,
    children: Vec<TreeChild>,
    /// The ID that the last `write_tree` computed.
    id: ObjectId,
    /// `Some` if `data` has been modified since `id` was computed.
    dirty: Option<UnchangedRanges>,
    /// The offset of this version's journal record, once the record is written.
    pub record_offset: OnceLock<JournalOffset>,
}

/// The target of a tree entry.
#[derive(Clone)]
pub enum TreeChild {
    /// A file or a symbolic link.
    File(JournalOffset),
    Tree(Arc<Tree>),
    Submodule,
}

impl TreeChild {
    pub fn as_tree(&self) -> Option<&Arc<Tree>> {
        if let Self::Tree(subtree) = self { Some(subtree) } else { None }
    }
}

/// The lengths of the prefix and suffix that a tree object shares with its previous version.
#[derive(Clone, Copy, Debug, Default)]
pub struct UnchangedRanges {
    pub prefix: usize,
    pub suffix: usize,
    /// The length of the previous version, or zero if there is none.
    pub previous_len: usize,
}

/// A modified tree object that `Tree::write_tree` has just hashed.
pub struct HashedTree<'a> {
    pub id: ObjectId,
    pub data: &'a [u8],
    pub previous_id: ObjectId,
    pub unchanged: UnchangedRanges,
}

#[derive(Clone, Copy)]
pub struct TreeEntry<'a> {
    pub name: &'a [u8],
    pub id: ObjectId,
    /// `None` for a submodule.
    pub kind: Option<ObjectKind>,
}

impl<'a> TreeEntry<'a> {
    /// Parses the first entry of `data`, and returns it with the remaining bytes.
    fn parse(data: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (mode, rest) = data.split_at(data.iter().position(|&byte| byte == b' ')?);
        let (name, rest) = rest[1..].split_at(rest[1..].iter().position(|&byte| byte == 0)?);
        let (id, rest) = rest[1..].split_first_chunk()?;
        let kind = match mode {
            b"40000" | b"040000" => Some(ObjectKind::Tree),
            b"160000" => None,
            _ => Some(ObjectKind::Blob),
        };
        Some((Self { name, id: ObjectId(*id), kind }, rest))
    }

    pub fn is_tree(&self) -> bool {
        self.kind == Some(ObjectKind::Tree)
    }

    /// Compares this entry with `name`. Git sorts a subtree as if its name ended in a slash.
    fn compare_name(&self, name: &[u8], is_tree: bool) -> Ordering {
        let common_len = self.name.len().min(name.len());
        let get_next_byte =
            |name: &[u8], is_tree: bool| name.get(common_len).copied().or(is_tree.then_some(b'/'));
        self.name[..common_len].cmp(&name[..common_len]).then_with(|| {
            get_next_byte(self.name, self.is_tree()).cmp(&get_next_byte(name, is_tree))
        })
    }
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            data: Vec::new(),
            entry_offsets: Vec::new(),
            children: Vec::new(),
            id: ObjectId::default(),
            dirty: Some(UnchangedRanges::default()),
            record_offset: OnceLock::new(),
        }
    }
}

impl Tree {
    /// Parses a tree object, and calls `resolve_child` for the target of each entry.
    pub fn parse<E: From<Error>>(
        data: Vec<u8>,
        mut resolve_child: impl FnMut(TreeEntry) -> Result<TreeChild, E>,
    ) -> Result<Self, E> {
        let (mut entry_offsets, mut children) = (Vec::new(), Vec::new());
        let (mut rest, mut previous_entry) = (data.as_slice(), None::<TreeEntry>);
        while !rest.is_empty() {
            entry_offsets.push((data.len() - rest.len()) as u32);
            let (entry, remaining) =
                TreeEntry::parse(rest).ok_or_else(|| Error::malformed("tree"))?;
            let order =
                previous_entry.map(|previous| previous.compare_name(entry.name, entry.is_tree()));
            if order == Some(Ordering::Greater) {
                return Err(Error::malformed("tree: its entries are not sorted").into());
            }
            children.push(resolve_child(entry)?);
            (rest, previous_entry) = (remaining, Some(entry));
        }
        let id = ObjectId::compute(ObjectKind::Tree, &data);
        Ok(Self { data, entry_offsets, children, id, dirty: None, record_offset: OnceLock::new() })
    }

    /// The ID that the last `write_tree` computed.
    pub fn id(&self) -> ObjectId {
        self.id
    }

    pub fn data(&self) -> &[u8] {
        &self.data
    }

    pub fn entries(&self) -> impl Iterator<Item = (TreeEntry<'_>, &TreeChild)> {
        self.entry_offsets.iter().map(|&start| self.parse_entry_at(start)).zip(&self.children)
    }

    pub fn get_child(&self, name: &[u8], is_tree: bool) -> Option<(ObjectId, &TreeChild)> {
        let index = self.find_entry(name, is_tree).ok()?;
        Some((self.parse_entry_at(self.entry_offsets[index]).id, &self.children[index]))
    }

    pub fn get_subtree(&self, path: &str) -> Option<&Self> {
        path.split_terminator('/').try_fold(self, |tree, name| {
            tree.get_child(name.as_bytes(), true)?.1.as_tree().map(Arc::as_ref)
        })
    }

    pub fn get_file(&self, path: &str) -> Option<(ObjectId, JournalOffset)> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        match self.get_subtree(directory)?.get_child(name.as_bytes(), false)? {
            (id, TreeChild::File(offset)) => Some((id, *offset)),
            _ => None,
        }
    }

    /// Appends the path of every file in this tree and its subtrees to `paths`, prefixed with
    /// `prefix`. Names that are not UTF-8 are skipped.
    pub fn list_files(&self, prefix: &str, paths: &mut Vec<String>) {
        for (entry, child) in self.entries() {
            match (str::from_utf8(entry.name), child) {
                (Ok(name), TreeChild::File(_)) => paths.push([prefix, name].concat()),
                (Ok(name), TreeChild::Tree(subtree)) => {
                    subtree.list_files(&format!("{prefix}{name}/"), paths)
                }
                _ => {}
            }
        }
    }

    /// Returns a deep copy in which each file's offset is mapped through `relocate`.
    pub fn clone_relocated(
        &self,
        relocate: &mut dyn FnMut(JournalOffset) -> Result<JournalOffset>,
    ) -> Result<Self> {
        let mut copy = Self { record_offset: OnceLock::new(), ..self.clone() };
        for child in &mut copy.children {
            match child {
                TreeChild::File(offset) => *offset = relocate(*offset)?,
                TreeChild::Tree(subtree) => *subtree = Arc::new(subtree.clone_relocated(relocate)?),
                TreeChild::Submodule => {}
            }
        }
        Ok(copy)
    }

    /// Writes a regular file at `path`, replacing any conflicting file or subtree.
    pub fn write_file(&mut self, path: &str, id: ObjectId, offset: JournalOffset) {
        let (name, subpath) = split_first_component(path);
        let is_tree = subpath.is_some();
        let index =
            self.find_entry(name, is_tree).unwrap_or_else(|_| self.insert_entry(name, is_tree));
        match subpath {
            Some(subpath) => self.get_subtree_mut(index).write_file(subpath, id, offset),
            None => {
                self.splice_entries(index..index + 1, &[b"100644 ", name, b"\0", &id.0].concat());
                self.children[index] = TreeChild::File(offset);
            }
        }
    }

    /// Removes the file at `path`, if it exists, and the subtrees that become empty.
    pub fn remove_file(&mut self, path: &str) {
        if self.get_file(path).is_none() {
            return;
        }
        let (name, subpath) = split_first_component(path);
        let Ok(index) = self.find_entry(name, subpath.is_some()) else { return };
        if let Some(subpath) = subpath {
            let child = self.get_subtree_mut(index);
            child.remove_file(subpath);
            if !child.children.is_empty() {
                return;
            }
        }
        self.delete_entry(index);
    }

    /// Hashes the modified trees, deepest first, passes each to `emit`, and returns the root's ID.
    pub fn write_tree(&mut self, emit: &mut dyn FnMut(HashedTree)) -> ObjectId {
        let Some(unchanged) = self.dirty.take() else { return self.id };
        let count_entries_before =
            |offset| self.entry_offsets.partition_point(|&start| (start as usize) < offset);
        for index in count_entries_before(unchanged.prefix)
            ..count_entries_before(self.data.len() - unchanged.suffix)
        {
            let end = self.get_entry_offset(index + 1);
            if let TreeChild::Tree(subtree) = &mut self.children[index]
                && subtree.dirty.is_some()
            {
                let id = Arc::make_mut(subtree).write_tree(emit);
                self.data[end - ObjectId::BYTES..end].copy_from_slice(&id.0);
            }
        }
        let previous_id =
            std::mem::replace(&mut self.id, ObjectId::compute(ObjectKind::Tree, &self.data));
        if previous_id != self.id {
            emit(HashedTree { id: self.id, data: &self.data, previous_id, unchanged });
        }
        self.id
    }

    fn get_entry_offset(&self, index: usize) -> usize {
        self.entry_offsets.get(index).map_or(self.data.len(), |&start| start as usize)
    }

    fn parse_entry_at(&self, start: u32) -> TreeEntry<'_> {
        TreeEntry::parse(&self.data[start as usize..])
            .expect("entries are validated on insertion")
            .0
    }

    fn find_entry(&self, name: &[u8], is_tree: bool) -> Result<usize, usize> {
        self.entry_offsets
            .binary_search_by(|&start| self.parse_entry_at(start).compare_name(name, is_tree))
    }

    fn get_subtree_mut(&mut self, index: usize) -> &mut Self {
        self.mark_dirty(self.get_entry_offset(index)..self.get_entry_offset(index + 1));
        match &mut self.children[index] {
            TreeChild::Tree(subtree) => Arc::make_mut(subtree),
            _ => unreachable!("a lookup with is_tree matches only a subtree"),
        }
    }

    /// Inserts an empty subtree, or a file with a placeholder ID, and returns the entry's index.
    fn insert_entry(&mut self, name: &[u8], is_tree: bool) -> usize {
        if let Ok(conflicting_index) = self.find_entry(name, !is_tree) {
            self.delete_entry(conflicting_index);
        }
        let (Ok(index) | Err(index)) = self.find_entry(name, is_tree);
        let (mode, child): (&[u8], _) = match is_tree {
            true => (b"40000 ", TreeChild::Tree(Arc::default())),
            false => (b"100644 ", TreeChild::File(JournalOffset::ABSENT)),
        };
        let start = self.get_entry_offset(index) as u32;
        let entry = [mode, name, b"\0", &ObjectId::default().0].concat();
        reserve_capacity(&mut self.data, entry.len());
        reserve_capacity(&mut self.entry_offsets, 1);
        reserve_capacity(&mut self.children, 1);
        self.splice_entries(index..index, &entry);
        self.entry_offsets.insert(index, start);
        self.children.insert(index, child);
        index
    }

    fn delete_entry(&mut self, index: usize) {
        self.splice_entries(index..index + 1, &[]);
        self.entry_offsets.remove(index);
        self.children.remove(index);
    }

    /// Replaces the encoded `entries` with `bytes`, and shifts the offsets of the following
    /// entries.
    fn splice_entries(&mut self, entries: Range<usize>, bytes: &[u8]) {
        let range = self.get_entry_offset(entries.start)..self.get_entry_offset(entries.end);
        self.mark_dirty(range.clone());
        let len_delta = bytes.len() as i32 - range.len() as i32;
        self.data.splice(range, bytes.iter().copied());
        if len_delta != 0 {
            for start in &mut self.entry_offsets[entries.end..] {
                *start = start.wrapping_add_signed(len_delta);
            }
        }
    }

    /// Records that the bytes in `range` of `data` are about to be modified.
    fn mark_dirty(&mut self, range: Range<usize>) {
        let previous_len = self.data.len();
        let unchanged = self.dirty.get_or_insert(UnchangedRanges {
            prefix: previous_len,
            suffix: previous_len,
            previous_len,
        });
        unchanged.prefix = unchanged.prefix.min(range.start);
        unchanged.suffix = unchanged.suffix.min(previous_len - range.end);
        self.record_offset.take();
    }
}

/// Splits `path` into its first component and the rest, if there is any.
fn split_first_component(path: &str) -> (&[u8], Option<&str>) {
    let mut parts = path.splitn(2, '/');
    (parts.next().unwrap_or_default().as_bytes(), parts.next())
}

/// Reserves capacity for `additional` items, growing by an eighth. Each push clones the modified
/// trees, and a clone has no spare capacity, so `Vec` would double it for one new entry.
fn reserve_capacity<T>(items: &mut Vec<T>, additional: usize) {
    if items.capacity() - items.len() < additional {
        items.reserve_exact(additional + items.len() / 8);
    }
}
