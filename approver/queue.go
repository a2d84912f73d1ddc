package approver

// A fairQueue gives each owner one turn in a round, however many requests it has.
type fairQueue struct {
	byOwner map[string][]*request
	round   []string
}

func (q *fairQueue) isEmpty() bool { return len(q.round) == 0 }

func (q *fairQueue) push(owner string, r *request) {
	if len(q.byOwner[owner]) == 0 {
		q.round = append(q.round, owner)
	}
	q.byOwner[owner] = append(q.byOwner[owner], r)
}

func (q *fairQueue) pop() *request {
	owner := shift(&q.round)
	requests := q.byOwner[owner]
	r := shift(&requests)
	if len(requests) == 0 {
		delete(q.byOwner, owner)
	} else {
		q.byOwner[owner], q.round = requests, append(q.round, owner)
	}
	return r
}

// shift takes the first item, and leaves no reference to it behind.
func shift[T string | *request](queue *[]T) T {
	first := (*queue)[0]
	clear((*queue)[:1])
	*queue = (*queue)[1:]
	return first
}
