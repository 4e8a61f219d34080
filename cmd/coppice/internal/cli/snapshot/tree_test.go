package snapshot

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	byRequest  = coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST
	byRollback = coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK
	bySchedule = coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE
)

func newHistory(id, parentSession, parentSnapshot string) *sessionHistory {
	return &sessionHistory{session: &coppicev1.Session{
		Id: id, ParentSessionId: parentSession, ParentSnapshotId: parentSnapshot, State: coppicev1.SessionState_SESSION_STATE_RUNNING,
	}}
}

func (r *sessionHistory) take(id string, cause coppicev1.SnapshotCause) *coppicev1.Snapshot {
	s := &coppicev1.Snapshot{Id: id, Cause: cause, Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, ParentSnapshotId: r.session.GetHeadSnapshotId()}
	r.snapshots, r.session.HeadSnapshotId = slices.Insert(r.snapshots, 0, s), id
	return s
}

func (r *sessionHistory) tick(from, to int) {
	for i := from; i <= to; i++ {
		r.take(fmt.Sprint("t", i), bySchedule)
	}
}

// drawn leaves out the gaps where times would be.
func drawn(allTicks bool, family ...sessionHistory) string {
	text := regexp.MustCompile(`,  to ?| +`).ReplaceAllString(strings.Join(drawFamily(family, allTicks), "\n"), " ")
	return "\n" + strings.ReplaceAll(text, " \n", "\n")
}

func TestTreeDrawsForksAndRollbacks(t *testing.T) {
	box := newHistory("box", "", "")
	box.take("a", byRequest)
	box.take("b", byRequest).BeforeCommand = "rm -rf x"
	box.take("c", byRollback)
	box.session.HeadSnapshotId = "a"
	box.take("d", byRequest)
	child := newHistory("child", "box", "b")
	child.take("e", byRequest)

	assert.Equal(t, `
@ box running
* d disk, request
| * c disk, left by a rollback
| | @ child running
| | * e disk, request
| | o child forked
| |/
| * b disk, request, before: rm -rf x
|/
* a disk, request
o box created`, drawn(false, *box, *child))
}

func TestTreeShowsWhatHasLostItsParent(t *testing.T) {
	assert.Equal(t, `
@ box running
| @ child running
| o child forked from a snapshot that is gone
|/
o box forked from old, which is gone`, drawn(false, *newHistory("box", "old", "a"), *newHistory("child", "box", "b")))
}

func TestTreeFoldsTicksButNotABranch(t *testing.T) {
	box := newHistory("box", "", "")
	box.tick(1, 1000)
	child := newHistory("child", "box", "t400")
	assert.Equal(t, `
@ box running
: 600 scheduled snapshots
| @ child running
| o child forked
|/
* t400 disk, schedule
: 399 scheduled snapshots
o box created`, drawn(false, *box, *child))
	assert.Equal(t, 1000, strings.Count(drawn(true, *box, *child), "* t"))
}

func TestSnapshotsFoldsTicksButNotACommand(t *testing.T) {
	box := newHistory("box", "", "")
	box.tick(1, 996)
	box.take("c", bySchedule).BeforeCommand = "make"
	box.tick(997, 999)

	var shown []string
	for _, row := range snapshotRows(box.snapshots, false)[1:] {
		shown = append(shown, row[0]+row[len(row)-1])
	}
	assert.Equal(t, []string{"t999", "t998", "t997", "cmake", "t996", "...(994 more: --all lists them)", "t1"}, shown)
	assert.Len(t, snapshotRows(box.snapshots, true), 1+1000)
}
