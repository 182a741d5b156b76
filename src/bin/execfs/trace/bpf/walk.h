// Whether the path of an exec leads into a plugin directory.
//
// No tracepoint shows the file that an execve opened, or failed to. But the kernel has just looked
// the path up, so it can be followed again through the dentry cache and the caller's mounts. Where
// that ends early, the rest of the path is taken as it is written.

enum { TEXT_START = PATH_MAX, REST_START = 1024, LONGEST_PATH = 1024 };
enum step { GO_ON, STOP, MATCH };
enum list { DENTRIES, MOUNTS };

// A device, and a path from the top of its filesystem that ends in a slash.
struct directory_key { u32 bits, device; char path[252]; };
// The value is the reader's number for the directory.
MAP(directories, LPM_TRIE, struct directory_key, u32, 1024, F_NO_PREALLOC);

struct walk {
    u64 root_mount, root_dentry, mount, dentry;
    u64 list_head, list_cursor, found;
    u64 at, name_length, built_at;
    u32 directory;
    struct directory_key key;
    // The path still to follow starts at `at`. A symlink's target is put in before it.
    char text[2 * PATH_MAX + LONGEST_PATH];
    // The result of `build_path` starts at `built_at`.
    char built[REST_START + LONGEST_PATH + 8];
    char name[LONGEST_PATH];
    // The path as the caller wrote it, if that is absolute.
    char absolute[LONGEST_PATH];
};
// One `slot` for each program, since one program may preempt another.
MAP(walks, PERCPU_ARRAY, u32, struct walk, 2, 0);

#define WALK(w, slot) \
    u32 walk_key = slot; \
    struct walk *w = map_lookup_elem(&walks, &walk_key); \
    if (!w) return 0
#define TEXT(w, offset) (w)->text[BELOW(2 * PATH_MAX, (w)->at + (offset))]
#define BUILT(w) (&(w)->built[BELOW(REST_START, (w)->built_at)])

INLINE u64 mount_of(u64 vfsmount) {
    return vfsmount - OFFSET(mount, mnt);
}

INLINE void move_to(struct walk *w, u64 path) {
    w->mount = mount_of(READ(path, path, mnt));
    w->dentry = READ(path, path, dentry);
}

GLOBAL int has_next_name(u32 slot, u64 dentry) {
    WALK(w, slot);
    probe_read_kernel(w->name, BELOW(NAME_SIZE, w->name_length), READ(dentry, dentry, d_name.name));
    LOOP(i, NAME_SIZE) {
        if (i == w->name_length)
            break;
        if (w->name[i] != TEXT(w, i))
            return 0;
    }
    // A removed file stays in its parent's list for as long as it is open.
    return READ(dentry, dentry, d_hash.pprev) && READ(dentry, dentry, d_parent) == w->dentry;
}

// Looks at a few more entries of a list, and says whether the search is over.
GLOBAL int search_some(u32 slot, u32 list) {
    WALK(w, slot);
    u64 sibling = EXISTS(dentry, d_sib) ? OFFSET(dentry, d_sib) : OFFSET(dentry___before_6_8, d_child);
    LOOP(i, 32) {
        u64 node = w->list_cursor = read_kernel(w->list_cursor, 8);
        if (!node || node == w->list_head)
            return 1;
        w->found = node - (list == MOUNTS ? OFFSET(mount, mnt_child) : sibling);
        if (list == MOUNTS ? READ(mount, w->found, mnt_mountpoint) == w->dentry
                           : READ(dentry, w->found, d_name.len) == w->name_length && has_next_name(slot, w->found))
            return 1;
        w->found = 0;
    }
    return 0;
}

// The mount on the current dentry, or its child with the next name, or 0.
GLOBAL u64 search(u32 slot, u32 list) {
    WALK(w, slot);
    u64 children = EXISTS(dentry, d_children) ? OFFSET(dentry, d_children) : OFFSET(dentry___before_6_8, d_subdirs);
    w->list_cursor = w->list_head = list == MOUNTS ? w->mount + OFFSET(mount, mnt_mounts) : w->dentry + children;
    w->found = 0;
    LOOP(i, 512) {
        if (search_some(slot, list))
            break;
    }
    return w->found;
}

// Puts the dentry's name before what is built, and says whether there was room.
GLOBAL int prepend_name(u32 slot, u64 dentry) {
    WALK(w, slot);
    u64 length = READ(dentry, dentry, d_name.len);
    if (length >= w->built_at)
        return 0;
    w->built_at -= length;
    probe_read_kernel(BUILT(w), BELOW(NAME_SIZE, length), READ(dentry, dentry, d_name.name));
    w->built_at--;
    *BUILT(w) = '/';
    return 1;
}

// Spells the current place and the rest of the path: from the caller's root, or else from the top
// of the filesystem.
GLOBAL int build_path(u32 slot, u32 from_root) {
    WALK(w, slot);
    u64 mount = w->mount, dentry = w->dentry;
    w->built_at = REST_START - 1;
    w->built[REST_START - 1] = TEXT(w, 0) ? '/' : 0;
    probe_read_kernel_str(&w->built[REST_START], LONGEST_PATH, (u64)&TEXT(w, TEXT(w, 0) == '/'));
    LOOP(i, 64) {
        u64 parent = READ(dentry, dentry, d_parent);
        if (from_root && mount == w->root_mount && dentry == w->root_dentry)
            return 1;
        if (from_root && dentry == READ(mount, mount, mnt.mnt_root)) {
            dentry = READ(mount, mount, mnt_mountpoint);
            mount = READ(mount, mount, mnt_parent);
            continue;
        }
        if (parent == dentry)
            return 1;
        if (!prepend_name(slot, dentry))
            return 0;
        dentry = parent;
    }
    return 0;
}

GLOBAL int rest_goes_up(u32 slot) {
    WALK(w, slot);
    LOOP(i, LONGEST_PATH) {
        u32 four = read_kernel((u64)&TEXT(w, i - 1), 4);
        if (!(four & 0xff00))
            break;
        if (four == ('/' | '.' << 8 | '.' << 16 | '/' << 24))
            return 1;
    }
    return 0;
}

GLOBAL int matches(u32 slot) {
    WALK(w, slot);
    if (!build_path(slot, 0))
        return 0;
    w->key.bits = 8 * (sizeof w->key - sizeof w->key.bits);
    w->key.device = READ(super_block, READ(dentry, w->dentry, d_sb), s_dev);
    probe_read_kernel(w->key.path, sizeof w->key.path, (u64)BUILT(w));
    u32 *directory = map_lookup_elem(&directories, &w->key);
    if (!directory || rest_goes_up(slot))
        return 0;
    w->directory = *directory;
    return 1;
}

GLOBAL int next_name_length(u32 slot) {
    WALK(w, slot);
    LOOP(i, NAME_SIZE) {
        char c = TEXT(w, i);
        if (!c || c == '/')
            return i;
    }
    return NAME_SIZE;
}

// Only a target that the filesystem keeps in `i_link` can be read.
INLINE enum step follow_symlink(struct walk *w, u64 inode) {
    s64 length = probe_read_kernel_str(w->name, LONGEST_PATH, READ(inode, inode, i_link)) - 1;
    if (length <= 0 || length >= w->at)
        return STOP;
    w->at += w->name_length - length;
    probe_read_kernel(&TEXT(w, 0), BELOW(LONGEST_PATH, length), (u64)w->name);
    if (w->name[0] == '/')
        w->mount = w->root_mount, w->dentry = w->root_dentry;
    return GO_ON;
}

// A plugin may be a mount or a symlink that leads elsewhere, so the match is tried before each.
GLOBAL int take_step(u32 slot) {
    WALK(w, slot);
    u64 mount = READ(dentry, w->dentry, d_flags) & mounted_flag() ? search(slot, MOUNTS) : 0;
    if (mount) {
        if (matches(slot))
            return MATCH;
        w->mount = mount, w->dentry = READ(mount, mount, mnt.mnt_root);
        return GO_ON;
    }
    if (TEXT(w, 0) == '/')
        w->at++;
    u64 length = w->name_length = next_name_length(slot);
    if (!TEXT(w, 0) || length == NAME_SIZE)
        return STOP;
    if (length == 2 && TEXT(w, 0) == '.' && TEXT(w, 1) == '.') {
        LOOP(i, 8) {
            if (w->mount == w->root_mount && w->dentry == w->root_dentry)
                break;
            if (w->dentry != READ(mount, w->mount, mnt.mnt_root)) {
                w->dentry = READ(dentry, w->dentry, d_parent);
                break;
            }
            w->dentry = READ(mount, w->mount, mnt_mountpoint);
            w->mount = READ(mount, w->mount, mnt_parent);
        }
    } else if (length > 1 || (length == 1 && TEXT(w, 0) != '.')) {
        u64 child = search(slot, DENTRIES), inode = READ(dentry, child, d_inode);
        if (!inode)
            return STOP;
        if (file_type(inode) == S_IFLNK)
            return matches(slot) ? MATCH : follow_symlink(w, inode);
        w->dentry = child;
    }
    w->at += w->name_length;
    return GO_ON;
}

// Follows the text at TEXT_START. A relative path starts at `file`, or else at the working directory.
GLOBAL int leads_to_plugin(u32 slot, u64 file) {
    WALK(w, slot);
    u64 fs = READ(task_struct, get_current_task(), fs);
    w->at = TEXT_START, w->absolute[0] = 0;
    move_to(w, fs + OFFSET(fs_struct, root));
    w->root_mount = w->mount, w->root_dentry = w->dentry;
    // So the kernel spells the path of an execveat.
    if ((*(u64 *)&w->text[TEXT_START]) == *(u64 *)"/dev/fd/") {
        u32 fd = 0;
        w->at += 8;
        LOOP(i, 8) {
            if (TEXT(w, 0) < '0')
                break;
            fd = 10 * fd + TEXT(w, 0) - '0', w->at++;
        }
        move_to(w, file_at(fd) + OFFSET(file, f_path));
    } else if (TEXT(w, 0) != '/') {
        move_to(w, file ? file + OFFSET(file, f_path) : fs + OFFSET(fs_struct, pwd));
    } else {
        probe_read_kernel_str(w->absolute, sizeof w->absolute, (u64)&w->text[TEXT_START]);
    }
    LOOP(i, 128) {
        int step = take_step(slot);
        if (step != GO_ON)
            return step == MATCH || matches(slot);
    }
    return 0;
}
