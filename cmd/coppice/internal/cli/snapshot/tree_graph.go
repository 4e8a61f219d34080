package snapshot

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The symbols of the graph.
const (
	symbolStart    = "o"
	symbolSnapshot = "*"
	symbolTicks    = ":"
	symbolNow      = "@"
)

// vertex is a session's start, one of its snapshots, or its present.
type vertex struct {
	symbol, text string
	snapshot     *coppicev1.Snapshot
	parent       *vertex
	// children descend from the vertex. The first continues its line, and the
	// others branch off.
	children []*vertex
}

func (v *vertex) attachTo(parent *vertex) {
	v.parent, parent.children = parent, append(parent.children, v)
}

// drawFamily draws newest first, as `git log --graph --topo-order` does.
func drawFamily(family []sessionHistory, allTicks bool) []string {
	vertices := map[string]*vertex{} // by the id of the snapshot, or of the session that starts there
	for _, r := range family {
		addHistory(vertices, r)
	}
	g := graph{allTicks: allTicks}
	g.draw(vertices[family[0].session.GetId()], "")
	return g.lines
}

// addHistory adds a session's vertices. One whose parent has been deleted is attached to the
// start of its session.
func addHistory(vertices map[string]*vertex, r sessionHistory) {
	s := r.session
	title := strings.TrimSpace(s.GetId() + " " + s.GetName())
	start := &vertex{symbol: symbolStart, text: title + "  " + output.Time(s.GetCreateTime()) + "  "}
	switch point, parent := vertices[s.GetParentSnapshotId()], vertices[s.GetParentSessionId()]; {
	case s.GetParentSessionId() == "":
		start.text += "created"
	case parent == nil:
		start.text += "forked from " + s.GetParentSessionId() + ", which is gone"
	case point == nil:
		start.text += "forked from a snapshot that is gone"
		start.attachTo(parent)
	default:
		start.text += "forked"
		start.attachTo(point)
	}

	own := map[string]*vertex{}
	for _, snapshot := range r.snapshots {
		own[snapshot.GetId()] = &vertex{symbol: symbolSnapshot, text: describeSnapshot(snapshot), snapshot: snapshot}
	}
	for _, snapshot := range r.snapshots {
		own[snapshot.GetId()].attachTo(cmp.Or(own[snapshot.GetParentSnapshotId()], start))
		vertices[snapshot.GetId()] = own[snapshot.GetId()]
	}
	vertices[s.GetId()] = start

	now := &vertex{symbol: symbolNow, text: title + "  " + output.Word(s.GetState())}
	now.attachTo(cmp.Or(own[s.GetHeadSnapshotId()], start))
	for v := now; v != start; v = v.parent { // The path to the present is drawn as the straight line.
		siblings := v.parent.children
		copy(siblings[1:], siblings[:slices.Index(siblings, v)])
		siblings[0] = v
	}
}

func describeSnapshot(s *coppicev1.Snapshot) string {
	cause := output.Word(s.GetCause())
	if s.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK {
		cause = "left by a rollback"
	}
	text := fmt.Sprintf("%s  %s  %s, %s", strings.TrimSpace(s.GetId()+" "+s.GetName()), output.Time(s.GetCreateTime()), output.Word(s.GetKind()), cause)
	if cmd := s.GetBeforeCommand(); cmd != "" {
		text += ", before: " + output.Truncate(cmd)
	}
	return text
}

type graph struct {
	allTicks bool
	lines    []string
}

// draw adds what descends from v, and then v. Lanes are the lines to its left.
func (g *graph) draw(v *vertex, lanes string) {
	newest, count := v, 1
	for g.folds(v) && g.folds(newest.children[0]) {
		newest, count = newest.children[0], count+1
	}
	for i, child := range newest.children {
		if i == 0 {
			g.draw(child, lanes)
		} else {
			g.draw(child, lanes+"| ")
			g.lines = append(g.lines, lanes+"|/")
		}
	}
	line := v.symbol + " " + v.text
	if count >= minFolded {
		line = fmt.Sprintf("%s %d scheduled snapshots, %s to %s", symbolTicks, count,
			output.Time(v.snapshot.GetCreateTime()), output.Time(newest.snapshot.GetCreateTime()))
	}
	g.lines = append(g.lines, lanes+line)
}

// folds reports whether v is a tick at which nothing branches off or ends.
func (g *graph) folds(v *vertex) bool {
	return !g.allTicks && isTick(v.snapshot) && len(v.children) == 1
}
